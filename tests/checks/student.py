"""A correct homework file in the chapter's call forms. The tests edit its text to plant bugs and to rewrite it."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class SkipFrame(gym.Wrapper):
    def __init__(self, env, skip):
        gym.Wrapper.__init__(self, env)
        self.repeats = skip

    def step(self, action):
        gain = 0
        for _ in range(self.repeats):
            frame, reward, over, late, info = self.env.step(action)
            gain += reward
            if over or late:
                break
        return frame, gain, over, late, info


class DuelingDQN(nn.Module):
    def __init__(self, in_dim, out_dim):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(in_dim[0], 8, 21, 21), nn.Tanh(), nn.Flatten())
        self.v_head = nn.Linear(128, 1)
        self.a_head = nn.Linear(128, out_dim)

    def forward(self, pixels):
        hidden = self.body(pixels)
        v, a = self.v_head(hidden), self.a_head(hidden)
        return v + a - a.mean(1, keepdim=True)


class Memory:
    def __init__(self, capacity, state_shape):
        self.capacity = capacity
        self.count = 0
        self.before = np.zeros((capacity, *state_shape), np.uint8)
        self.after = np.zeros((capacity, *state_shape), np.uint8)
        self.actions = np.zeros(capacity, np.int64)
        self.rewards = np.zeros(capacity, np.float32)
        self.flags = np.zeros(capacity, np.float32)

    def add(self, s0, a0, r1, s1, terminated):
        slot = self.count % self.capacity
        self.before[slot], self.after[slot] = s0, s1
        self.actions[slot], self.rewards[slot], self.flags[slot] = a0, r1, terminated
        self.count += 1

    def get(self, batch_size):
        rows = np.random.randint(min(self.count, self.capacity), size=batch_size)
        s0 = torch.tensor(self.before[rows]) / 255
        s1 = torch.tensor(self.after[rows]) / 255
        a0, r1 = torch.tensor(self.actions[rows]), torch.tensor(self.rewards[rows])
        return s0, a0, r1, s1, torch.tensor(self.flags[rows])


class Agent:
    def __init__(
        self,
        state_shape,
        action_n,
        double_q=True,
        gamma=0.95,
        epsilon=1.0,
        epsilon_decay=0.99999,
        epsilon_min=0.05,
        capacity=20_000,
        lr=2e-4,
    ):
        self.action_n, self.double_q, self.gamma = action_n, double_q, gamma
        self.epsilon, self.decay, self.epsilon_min = epsilon, epsilon_decay, epsilon_min
        self.updating_net = DuelingDQN(state_shape, action_n)
        self.frozen_net = DuelingDQN(state_shape, action_n)
        self.sync()
        self.optimizer = torch.optim.Adam(self.updating_net.parameters(), lr)
        self.buffer = Memory(capacity, state_shape)

    def take_action(self, state):
        self.epsilon = max(self.epsilon_min, self.epsilon * self.decay)
        if np.random.random() < self.epsilon:
            return np.random.randint(0, self.action_n)
        inputs = torch.tensor(state[None]) / 255
        return self.updating_net(inputs).argmax().item()

    def update_net(self, batch_size):
        s0, a0, r1, s1, ended = self.buffer.get(batch_size)
        rows = torch.arange(batch_size)
        with torch.no_grad():
            selector = self.updating_net if self.double_q else self.frozen_net
            best = selector(s1).argmax(1)
            future = self.frozen_net(s1)[rows, best]
            y = r1 + self.gamma * (1 - ended) * future
        q = self.updating_net(s0)[rows, a0]
        loss = nn.functional.smooth_l1_loss(q, y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def sync(self):
        weights = self.updating_net.state_dict()
        self.frozen_net.load_state_dict(weights)


if __name__ == "__main__":
    env = SkipFrame(gym.make("CarRacing-v3", continuous=False), 4)
    env = gym.wrappers.ResizeObservation(gym.wrappers.GrayscaleObservation(env), (84, 84))
    env = gym.wrappers.FrameStackObservation(env, 4)
    agent = Agent(env.observation_space.shape, env.action_space.n)
    step = 0
    for episode in range(400):
        state, _ = env.reset()
        score, done = 0, False
        while not done:
            step += 1
            action = agent.take_action(state)
            following, reward, terminated, truncated, _ = env.step(action)
            score += reward
            done = terminated or truncated
            agent.buffer.add(state, action, reward, following, terminated)
            state = following
            if step > 32 and step % 4 == 0:
                agent.update_net(32)
            if step % 300 == 0:
                agent.sync()
        print(episode, score)
