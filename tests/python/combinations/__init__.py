"""Trains random models under random combinations of features, and compares with one process.

A seed fixes a plan: a model, an optimizer and one to three phases. Each phase starts new ranks with
a layout of its own, which resume from the checkpoint of the phase before and take a few steps.

    plan.py       the plan
    drawing.py    how a seed draws it
    features.py   the names of its features
    models.py     the model, the batches and the loss, in plain torch
    layouts.py    a rank's process groups, and how its model is split among tensor ranks
    training.py   what a rank does with isograd, and what it records
    reference.py  replays the steps in one process, and compares with the records
    overlap.py    turns overlap on for shared memory, and finds it in the ranks' trace
    run.py        starts the processes

elastic_run.py trains the same model and optimizer under an ElasticTrainer that loses a rank.

To add a feature:

1. Give `Plan`, `Phase` or `Step` a field. Draw it from a generator of its own, such as
   `Dice(f"{plan.seed} {phase.index} async saves")`, so that each seed keeps its other features.
2. Name it in `FEATURES`. A test then fails until one of the seeds that CI runs has it.
3. Use it in `training.py`. The reference changes only if one process's result does.
"""
