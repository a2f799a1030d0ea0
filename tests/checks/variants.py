"""Edits of student.py. Each is a sequence of (old text, new text) pairs, flattened."""

# ruff: noqa: E501 - one variant per line

from pathlib import Path

SOURCE = Path(__file__).with_name("student.py").read_text(encoding="utf-8")
SUM = "v + a - a.mean(1, keepdim=True)"
TARGET = "r1 + self.gamma * (1 - ended) * future"
PREDICTION = "self.updating_net(s0)[rows, a0]"
LOSS = "nn.functional.smooth_l1_loss(q, y)"
OPTIMIZER = "torch.optim.Adam(self.updating_net.parameters(), lr)"
DECAY = "self.epsilon = max(self.epsilon_min, self.epsilon * self.decay)"
COPY = "self.frozen_net.load_state_dict(weights)"
ADD = "agent.buffer.add(state, action, reward, following, terminated)"
SIZE = "min(self.count, self.capacity)"
NEW_FROZEN_NET = "self.frozen_net = DuelingDQN(state_shape, action_n)"
GUARD = 'if __name__ == "__main__":'
PRINT = "print(episode, score)"
ZERO_GRAD, STEP = "self.optimizer.zero_grad()", "self.optimizer.step()"
INVERTED_GET = ("torch.tensor(self.flags[rows])", "1 - torch.tensor(self.flags[rows])")
INVERTED_ADD = ("following, terminated)", "following, not terminated)")


def edit_source(*edits):
    source = SOURCE
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


# The check that must fail, a phrase of its cause, and the edits.
BUGS = [
    ("SkipFrame.reward", "only the last frame's", "gain += reward", "gain = reward"),
    ("SkipFrame.reward", "averaged", "frame, gain,", "frame, gain / self.repeats,"),
    ("SkipFrame.repeat", "range is not skip", "range(self.repeats)", "range(1, self.repeats)"),
    ("SkipFrame.repeat", "calls itself", "self.env.step(action)", "self.step(action)"),
    ("SkipFrame.ending", "does not break", "if over or late:", "if late:"),
    ("SkipFrame.ending", "swapped, merged", "gain, over, late,", "gain, over or late, late,"),
    ("DuelingDQN.sum", "batch axis 0", "a.mean(1,", "a.mean(0,"),
    ("DuelingDQN.sum", "has no axis", "a.mean(1, keepdim=True)", "a.mean()"),
    ("DuelingDQN.sum", "not subtracted", SUM, "v + a"),
    ("DuelingDQN.sum", "added, not subtracted", "- a.mean", "+ a.mean"),
    ("DuelingDQN.sum", "V is not added", SUM, "a - a.mean(1, keepdim=True)"),
    ("DuelingDQN.sum", "ReLU follows the sum", SUM, f"({SUM}).relu()"),
    ("DuelingDQN.sum", "one output per action", "Linear(128, 1)", "Linear(128, out_dim)"),
    ("DuelingDQN.output", "keepdim", ", keepdim=True", ""),
    ("DuelingDQN.layers", "no activations", "nn.Tanh(), ", ""),
    ("DuelingDQN.layers", "detached", "return v +", "return v.detach() +"),
    ("DuelingDQN.parameters", "created in forward", "self.v_head(hidden)", "nn.Linear(128, 1)(hidden)"),
    ("Memory.empty_slots", "empty slots", SIZE, "self.capacity"),
    ("Memory.empty_slots", "empty slots", SIZE, "self.capacity", "np.zeros((capacity, *state_shape), np.uint8)", "np.random.randint(np.random.randint(99, 256), size=(capacity, *state_shape), dtype=np.uint8)"),
    ("Memory.wrap_around", "beyond min(count", SIZE, "self.count"),
    ("Memory.wrap_around", "% capacity", "self.count % self.capacity", "self.count"),
    ("Memory.wrap_around", "does not wrap", "self.count % self.capacity", "min(self.count, self.capacity - 1)"),
    ("Memory.contents", "does not sample from all", SIZE, f"{SIZE} - 1"),
    ("Memory.contents", "integer dtype", "rewards = np.zeros(capacity, np.float32)", "rewards = np.zeros(capacity, int)"),
    ("Memory.contents", "resets it to 0", "self.count += 1", "self.count = (self.count + 1) % self.capacity"),
    ("Memory.contents", "copy of s0", "= s0, s1", "= s0, s0"),
    ("Memory.contents", "swapped", "= s0, s1", "= s1, s0"),
    ("Memory.contents", "cannot hold the pixels", "= s0, s1", "= s0 / 255, s1 / 255"),
    ("Memory.contents", "only one of s0 and s1", "self.after[rows]) / 255", "self.after[rows]).float()"),
    ("Memory.contents", "different indices", "self.actions[rows]", "self.actions[rows[::-1]]"),
    ("Memory.contents", "never stored", "= a0, r1, terminated", "= a0, r1, 0"),
    ("Agent.double_target", "frozen_net selects", "selector(s1)", "self.frozen_net(s1)"),
    ("Agent.dqn_target", "although double_q is False", "selector(s1)", "self.updating_net(s1)"),
    ("Agent.double_target", "updating_net", "future = self.frozen_net", "future = self.updating_net"),
    ("Agent.double_target", "selected in the state s", "selector(s1)", "selector(s0)"),
    ("Agent.double_target", "evaluated in the state s", "frozen_net(s1)[", "frozen_net(s0)["),
    ("Agent.double_target", "stored action is evaluated", "[rows, best]", "[rows, a0]"),
    ("Agent.double_target", "gamma is missing", "self.gamma * (1", "(1"),
    ("Agent.double_target", "discount is 0.99", "self.gamma * (1", "0.99 * (1"),
    ("Agent.double_target", "(1 - terminated) is missing", " * (1 - ended)", ""),
    ("Agent.double_target", "mask is inverted", "(1 - ended)", "ended"),
    ("Agent.double_target", "also multiplies the reward", TARGET, "(r1 + self.gamma * future) * (1 - ended)"),
    ("Agent.double_target", "broadcasting", PREDICTION, "self.updating_net(s0).gather(1, a0[:, None])"),
    ("Agent.double_target", "broadcasting", "[rows, best]", ".gather(1, best[:, None])"),
    ("Agent.double_target", "broadcasting", "[rows, a0]", "[:, a0]"),
    ("Agent.double_target", "not indexed by the stored action", "[rows, a0]", ".amax(1)"),
    ("Agent.double_target", "signed difference", LOSS, "(q - y).mean()"),
    ("Agent.double_target", "no parentheses", TARGET, "r1 + self.gamma * future * 1 - ended"),
    ("Agent.target_gradient", "flow through the target", "torch.no_grad()", "torch.enable_grad()"),
    ("Agent.optimizer", "zero_grad() is not called", ZERO_GRAD, "pass"),
    ("Agent.optimizer", "step() is not called", STEP, "pass"),
    ("Agent.optimizer", "backward() is not called", "loss.backward()", "pass"),
    ("Agent.optimizer", "between backward() and step()", STEP, f"{ZERO_GRAD}; {STEP}"),
    ("Agent.optimizer", "parameters of frozen_net", "Adam(self.updating_net", "Adam(self.frozen_net"),
    ("Agent.optimizer", "only some", "Adam(self.updating_net", "Adam(self.updating_net.a_head"),
    ("Agent.optimizer", "loses its state", ZERO_GRAD, f"lr = 1e-4; self.optimizer = {OPTIMIZER}; {ZERO_GRAD}"),
    ("Agent.sync", "alias", COPY, "self.frozen_net = self.updating_net"),
    ("Agent.sync", "alias", "load_state_dict(weights)", "load_state_dict(weights, assign=True)"),
    ("Agent.sync", "wrong direction", COPY, "self.updating_net.load_state_dict(self.frozen_net.state_dict())"),
    ("Agent.sync", "does not copy", COPY, "pass"),
    ("Agent.initial_copy", "not initialised as a copy", "self.sync()", "pass"),
    ("Agent.exploration", "inverted", "random() < self", "random() > self"),
    ("Agent.exploration", "not uniform", "np.random.random()", "np.random.randn()"),
    ("Agent.exploration", "omits an action", "0, self.action_n)", "0, self.action_n - 1)"),
    ("Agent.exploration", "upper bound", "0, self.action_n)", "0, self.action_n + 1)"),
    ("Agent.exploration", "frozen_net selects", "self.updating_net(inputs)", "self.frozen_net(inputs)"),
    ("Agent.exploration", "not its index", ".argmax().item()", ".max().item()"),
    ("Agent.epsilon", "collapses", "= max(self.epsilon_min", "= min(self.epsilon_min"),
    ("Agent.epsilon", "increases", "* self.decay", "/ self.decay"),
    ("Agent.epsilon", "not limited", DECAY, "self.epsilon *= self.decay"),
    ("Agent.epsilon", "only in the greedy branch", DECAY, "pass", "inputs = ", f"{DECAY}; inputs = "),
    ("Agent.pixel_scale", "not divided by 255 on the way from take_action", "[None]) / 255", "[None]).float()"),
    ("Agent.pixel_scale", "not divided by 255 on the way from update_net", "[rows]) / 255", "[rows]).float()"),
    ("Agent.pixel_scale", "twice", "self.body(pixels)", "self.body(pixels / 255)"),
    ("loop.termination", "truncation is stored", "following, terminated)", "following, done)"),
    ("loop.termination", "inverted or constant", *INVERTED_ADD),
    ("loop.termination", "not stored", "following, terminated)", "following, False)"),
    ("loop.termination", "breaks before", ADD, f"if done: break\n            {ADD}"),
    ("loop.state", "stale", "state = following", "pass"),
    ("loop.state", "overwritten before", ADD, f"state = following; {ADD}"),
    ("loop.state", "env.reset() is not assigned", "state, _ = env.reset()", "env.reset()", "step = 0", "step, (state, _) = 0, env.reset()"),
    ("loop.storing", "running total", "action, reward, following", "action, score, following"),
    ("loop.storing", "not the one that env.step received", "_ = env.step(action)", "_ = env.step(env.action_space.sample())"),
    ("loop.storing", "never calls buffer.add", ADD, "pass", "agent.update_net(32)", "pass"),
    ("loop.episodes", "when truncated is true", "done = terminated or truncated", "done = terminated"),
    ("loop.episodes", "inside the episode loop", "score, done = 0, False", "score, done, agent = 0, False, Agent((4, 84, 84), 5)"),
    ("loop.epsilon", "reset at the start", "score, done = 0, False", "score, done, agent.epsilon = 0, False, 1.0"),
    ("loop.sync", "at every step", "step % 300 == 0", "step % 300"),
    ("loop.sync", "constant step counter", "step += 1", "pass", "step > 32", "agent.buffer.count > 32"),
    ("loop.run", "continuous=False", ", continuous=False", ""),
    ("loop.run", "five values", "terminated, truncated, _ = env.step", "terminated, truncated = env.step"),
]  # fmt: skip

# The loop must run for thousands of steps to show these.
SLOW_BUGS = [
    ("loop.sync", "never calls sync", "agent.sync()", "pass"),
    ("loop.sync", "restarts with each episode", "score, done = 0, False", "score, done, step = 0, False, 0"),
    ("loop.updates", "never calls update_net", "agent.update_net(32)", "pass"),
    ("loop.epsilon", "never decays", DECAY, "pass"),
]

LIST_MEMORY = """
class Memory:
    def __init__(self, capacity, state_shape):
        self.items = collections.deque(maxlen=capacity)

    def add(self, *transition):
        self.items.append(transition)

    def get(self, batch_size):
        s0, a0, r1, s1, ended = map(np.array, zip(*random.sample(self.items, batch_size)))
        s0, s1, r1, ended = (torch.tensor(x, dtype=torch.float32) for x in (s0 / 255, s1 / 255, r1, ended))
        return s0, torch.tensor(a0), r1, s1, ended


class Agent:"""
SOFT_COPY = "for name, weight in self.frozen_net.state_dict().items(): weight.lerp_(weights[name], 0.005)"
COUNTED_SYNC = f"{STEP}\n        self.updates += 1\n        if self.updates % 200 == 0: self.sync()"
IMPORTS = ("import torch\n", "import argparse, collections, copy, random, torch\n")

# Correct files in which only Memory.format is not tested.
BATCH_FORMATS = {
    "1 - terminated from get": (*INVERTED_GET, "(1 - ended)", "ended"),
    "1 - terminated from the loop": (*INVERTED_ADD, "(1 - ended)", "ended"),
    "both states first": ("return s0, a0, r1, s1,", "return s0, s1, a0, r1,", "s0, a0, r1, s1, ended =", "s0, s1, a0, r1, ended ="),
}  # fmt: skip

REWRITES = {
    "unchanged": (),
    "gather, MSE and RMSprop": (
        PREDICTION, "self.updating_net(s0).gather(1, a0[:, None])",
        LOSS, "nn.MSELoss()(q, y[:, None])",
        "optim.Adam", "optim.RMSprop",
    ),
    "summed L1, SGD and clipping": (
        LOSS, "(q - y).abs().sum()",
        "optim.Adam", "optim.SGD",
        STEP, f"nn.utils.clip_grad_norm_(self.updating_net.parameters(), 0.01); {STEP}",
    ),
    "clamped gradients, and zero_grad last": (
        ZERO_GRAD, "pass",
        STEP, f"[p.grad.data.clamp_(-1, 1) for p in self.updating_net.parameters()]; {STEP}; {ZERO_GRAD}",
    ),
    "max advantage, detach and forward": (
        "a.mean(1,", "a.amax(1,",
        "torch.no_grad()", "torch.enable_grad()",
        LOSS, "nn.functional.huber_loss(q, y.detach())",
        "self.updating_net(s0)", "self.updating_net.forward(s0)",
    ),
    "one head, BatchNorm and Dropout": (
        "nn.Tanh()", "nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1)",
        "self.v_head = nn.Linear(128, 1)", "pass",
        "Linear(128, out_dim)", "Linear(128, out_dim + 1)",
        "self.v_head(hidden), self.a_head(hidden)", "self.a_head(hidden).split([1, 5], 1)",
    ),
    "deepcopy with requires_grad False": (
        *IMPORTS,
        COPY, "self.frozen_net = copy.deepcopy(self.updating_net).requires_grad_(False)",
        "torch.no_grad()", "torch.enable_grad()",
    ),
    "a soft update at every step": (
        *IMPORTS,
        NEW_FROZEN_NET, "self.frozen_net = copy.deepcopy(self.updating_net)",
        COPY, SOFT_COPY,
        "step % 300 == 0", "True",
    ),
    "a counted sync in update_net": ("self.sync()", "self.sync(); self.updates = 0", STEP, COUNTED_SYNC, "agent.sync()", "pass"),
    "the first copy in the loop": ("self.sync()", "pass", "step = 0", "step = 0; agent.sync()"),
    "one pass over both states": (
        "rows = torch.arange(batch_size)", "rows = torch.arange(batch_size); both = self.updating_net(torch.cat([s0, s1]))",
        "selector(s1)", "(both[batch_size:] if self.double_q else selector(s1))",
        "self.updating_net(s0)[", "both[",
    ),
    "a deque without replacement, and Python's random": (
        *IMPORTS, "\nclass Agent:", LIST_MEMORY, "np.random.random()", "random.random()",
    ),
    "scaling in the network": (" / 255", "", "self.body(pixels)", "self.body(pixels.float() / 127.5 - 1)"),
    "scaling in a wrapper, float storage and smaller frames": (
        " / 255", "", "np.uint8", "np.float32", "(84, 84)", "(64, 64)", "21, 21", "16, 16",
        "    agent = Agent", "    env = gym.wrappers.TransformObservation(env, lambda s: np.float32(s / 255), None)\n    agent = Agent",
    ),
    "linear decay": ("0.99999", "1e-5", "self.epsilon * self.decay", "self.epsilon - self.decay"),
    "a schedule from a step counter": (
        "self.sync()", "self.sync(); self.steps = 0",
        DECAY, "self.steps += 1; self.epsilon = max(self.epsilon_min, 1 - self.steps / 50_000)",
    ),
    "a warm-up inside update_net": ("        s0, a0, r1, s1, ended = self", "        if self.buffer.count < 200: return\n        s0, a0, r1, s1, ended = self"),
    "decay and sync per episode": (
        DECAY, "pass", "step % 300 == 0", "done and episode % 4 == 3",
        PRINT, "agent.epsilon = max(0.05, agent.epsilon * 0.99)",
    ),
    "a boolean mask and scaled rewards": (TARGET, "0.1 * r1 + self.gamma * future.masked_fill(ended.bool(), 0)"),
    "a warm-up with the action space's NumPy integers": (
        "action = agent.take_action(state)", "action = env.action_space.sample() if step < 30 else agent.take_action(state)",
    ),
    "gamma as a global constant": (
        "        gamma=0.95,\n", "", "double_q, gamma", "double_q, GAMMA", "self.gamma * (1", "GAMMA * (1",
        "\nclass Agent:", "\nGAMMA = 0.97\nclass Agent:",
    ),
    "one-hot actions": (
        "a0, r1 = torch.tensor(self.actions[rows]),", "a0, r1 = torch.eye(5)[self.actions[rows]],",
        PREDICTION, "(self.updating_net(s0) * a0).sum(1)",
    ),
    "the next state before the reward in add": (
        "add(self, s0, a0, r1, s1,", "add(self, s0, a0, s1, r1,", "action, reward, following,", "action, following, reward,",
    ),
    "main, argparse and saving": (
        *IMPORTS,
        GUARD, "def main():\n    argparse.ArgumentParser().parse_args()",
        PRINT, f"torch.save(agent.updating_net, 'model.pt')\n\n{GUARD}\n    main()",
    ),
    "no guard, and skipped opening frames": (
        GUARD, "if True:", "score, done = 0, False", "score, done, state = 0, False, [env.step(0) for _ in range(12)][-1][0]",
    ),
    "the names of CarRacing-v2": (
        "-v3", "-v2", "Grayscale", "GrayScale", "(84, 84)", "shape=84", "FrameStackObservation(env, 4)", "FrameStack(env, num_stack=4)",
    ),
}  # fmt: skip
