"""Closed-loop tasks for policies: demonstrations, and the success rate of a policy's rollouts."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

HORIZON = 8
EXECUTED_STEPS = 4
"""A policy predicts HORIZON actions, of which this many are executed before it is called again."""

Observations = dict[str, np.ndarray]
Policy = Callable[[Observations], np.ndarray]
"""A batch of observations → chunks of actions (N, HORIZON, action_size)."""


class Demonstrations(NamedTuple):
    actions: np.ndarray
    observations: Observations


def make_chunks(actions: np.ndarray) -> np.ndarray:
    """Return the chunk that starts at each of an episode's ``actions``. The last one repeats."""
    steps = np.arange(len(actions))[:, None] + np.arange(HORIZON)
    return actions[steps.clip(max=len(actions) - 1)].astype(np.float32)


class ObstacleTask:
    """A point passes a round obstacle, on its left or its right, to reach a goal.

    The obstacle and the goal are visible only to a camera. The expert takes either side with equal
    probability, so the mean of its actions leads into the obstacle.
    """

    image_size = 32
    step_count = 12
    obstacle_radius = 0.25
    clearance = 0.42
    goal_radius = 0.15

    def collect(self, seed: int, episode_count: int = 1000) -> Demonstrations:
        rng = np.random.default_rng([seed, 0])
        start, obstacle, goal = self._draw_scenes(rng, episode_count)
        offset = rng.choice([-1, 1], (episode_count, 1)) * [self.clearance, 0]
        fraction = np.linspace(0, 1, self.step_count + 1)[:, None, None]
        detour = obstacle + offset - (start + goal) / 2
        path = start + fraction * (goal - start) + np.sin(np.pi * fraction) * detour
        # The expert corrects for perturbed positions, so the data shows how to recover.
        positions = path[:-1] + rng.normal(0, 0.02, path[:-1].shape)
        steps = np.concatenate([np.diff(path, axis=0), np.zeros((HORIZON, episode_count, 2))])
        chunks = np.stack([steps[i : i + HORIZON] for i in range(self.step_count)])
        chunks[:, 0] = path[1:] - positions
        observations = [self._observe(position, obstacle, goal) for position in positions]
        return Demonstrations(
            chunks.swapaxes(1, 2).reshape(-1, HORIZON, 2).astype(np.float32),
            {name: np.concatenate([o[name] for o in observations]) for name in observations[0]},
        )

    def measure_success(self, policy: Policy, seed: int, episode_count: int = 500) -> float:
        position, obstacle, goal = self._draw_scenes(
            np.random.default_rng([seed, 1]), episode_count
        )
        has_collided = np.zeros(episode_count, bool)
        for _ in range(self.step_count // EXECUTED_STEPS):
            chunks = policy(self._observe(position, obstacle, goal))
            for step in range(EXECUTED_STEPS):
                position = position + chunks[:, step]
                has_collided |= np.linalg.norm(position - obstacle, axis=1) < self.obstacle_radius
        is_at_goal = np.linalg.norm(position - goal, axis=1) < self.goal_radius
        return float((is_at_goal & ~has_collided).mean())

    def _draw_scenes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return the start, the obstacle and the goal, (3, count, 2)."""
        centers = np.array([[0, -0.8], [0, 0], [0, 0.8]])[:, None]
        ranges = np.array([[0.3, 0.05], [0.25, 0.1], [0.4, 0.1]])[:, None]
        return centers + ranges * rng.uniform(-1, 1, (3, count, 2))

    def _observe(self, position: np.ndarray, *scene: np.ndarray) -> Observations:
        axis = np.linspace(-1, 1, self.image_size, dtype=np.float32)
        centers = np.stack([position, *scene], 2).astype(np.float32)[:, :, None, None]
        distances = np.hypot(axis[:, None] - centers[:, 0], axis[:, None, None] - centers[:, 1])
        radii = np.float32([0.08, self.obstacle_radius, self.goal_radius])
        coverage = ((radii - distances) * self.image_size / 2 + 0.5).clip(0, 1)
        return {"state": position.astype(np.float32), "frame": (255 * coverage).astype(np.uint8)}


class MetaWorldTasks:
    """One policy for six tasks of Meta-World (Yu et al., 2019), from states and a task's index."""

    names = ("push", "pick-place", "basketball", "hammer", "peg-insert-side", "shelf-place")
    max_step_count = 128

    def collect(self, seed: int, episode_count: int = 10) -> Demonstrations:
        """Record ``episode_count`` successful episodes of each task's scripted expert."""
        from metaworld.policies import ENV_POLICY_MAP

        chunks, states = [], []
        for index, name in enumerate(self.names):
            environment = self._create_environment(name, 2 * seed)
            expert = ENV_POLICY_MAP[f"{name}-v3"]()

            def act(state: np.ndarray, expert: Any = expert) -> np.ndarray:
                with warnings.catch_warnings(action="ignore"):  # Its actions exceed the range.
                    return expert.get_action(state.copy()).clip(-1, 1)[None]

            while len(chunks) < (index + 1) * episode_count:
                is_success, episode_states, actions = self._run_episode(environment, act)
                if is_success:
                    chunks.append(make_chunks(actions))
                    states.append(self._observe(episode_states, index))
        return Demonstrations(np.concatenate(chunks), {"state": np.concatenate(states)})

    def measure_success(self, policy: Policy, seed: int, episode_count: int = 20) -> float:
        """Return the mean over ``episode_count`` new scenes of each task."""
        results = []
        for index, name in enumerate(self.names):
            environment = self._create_environment(name, 2 * seed + 1)

            def act(state: np.ndarray, index: int = index) -> np.ndarray:
                return policy({"state": self._observe(state[None], index)})[0, :EXECUTED_STEPS]

            results += [self._run_episode(environment, act)[0] for _ in range(episode_count)]
        return float(np.mean(results))

    def _create_environment(self, name: str, seed: int) -> Any:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE

        environment = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{name}-v3-goal-observable"](seed=seed)
        # Each reset then draws a new scene from the seed.
        environment._freeze_rand_vec = False
        environment.seeded_rand_vec = True
        return environment

    def _run_episode(
        self, environment: Any, act: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[bool, np.ndarray, np.ndarray]:
        """Return whether the episode succeeded, and its states and actions."""
        state, _ = environment.reset()
        states, actions = [], []
        while len(actions) < self.max_step_count:
            for action in act(state):
                states.append(state)
                actions.append(action)
                state, *_, info = environment.step(action)
                if info["success"]:
                    return True, np.array(states), np.array(actions)
        return False, np.array(states), np.array(actions)

    def _observe(self, states: np.ndarray, task_index: int) -> np.ndarray:
        task = np.eye(len(self.names))[[task_index] * len(states)]
        return np.concatenate([states, task], 1, dtype=np.float32)


TASKS = {"obstacle": ObstacleTask(), "meta-world": MetaWorldTasks()}
