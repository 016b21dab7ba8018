def bold(observation, rng, share=0.5):
    return observation.actions[rng.random() < share]
