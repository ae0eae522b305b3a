"""Learn a protocol's profile from its messages. The entry point is `learner.learn_profile`."""
