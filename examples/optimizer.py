"""Trains with Adafactor's factored second moment, in place of Muon.

k3train train --config smoke --workdir runs/adafactor --config.optimizer.peak_lr=3e-3 \
    --config.optimizer.name=examples/optimizer.py:adafactor --config.optimizer.options.weight_decay=0.05
"""

import optax


def adafactor(learning_rate, specs, weight_decay=0.1):
    """It is traced with the step, and `learning_rate` is the schedule's value for that step.

    The parameters are a flat dict by path, and `specs` has the `ParamSpec` of each. Those under `stack.`
    have one more axis than their spec, at the front, which counts layers. Gradients arrive already clipped.
    """
    return optax.chain(
        optax.scale_by_factored_rms(min_dim_size_to_factor=16),
        optax.add_decayed_weights(weight_decay, mask={path: spec.decay for path, spec in specs.items()}),
        optax.scale(-learning_rate),
    )
