"""The differentiable pass: each text's own gradient, by the states that leave some layers. Weights are frozen."""
