import itertools

from dueling_toolkit.tasks.construction import make_agent
from dueling_toolkit.tasks.gym_task import GymTask
from dueling_toolkit.training.exploration import iterate_random_steps


def test_random_steps_hold_actions_longest_in_the_first_environment():
    settings = GymTask(num_envs=4, n_steps=1, buffer_size=2000, device="cpu")
    agent = make_agent(settings)
    infos = list(itertools.islice(iterate_random_steps(agent, settings.make_envs("train", 4), 0), 500))
    actions = agent.buffer.A0.reshape(500, 4)
    change_rates = (actions[1:] != actions[:-1]).mean(0)
    assert change_rates[0] < 0.03 < change_rates[2] < 0.45 < change_rates[3]
    assert agent.buffer.Dn.sum() == sum(info["_episode"].sum() for info in infos if "episode" in info) > 0


def test_random_steps_stop_once_rewards_differ():
    settings = GymTask(env_id="LunarLander-v3", num_envs=4, total_steps=1000, device="cpu")
    steps = iterate_random_steps(make_agent(settings), settings.make_envs("train", 4), 0)
    assert len(list(itertools.islice(steps, 10))) == 1
