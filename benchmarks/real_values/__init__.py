"""Scores optrace's verdicts on the activations and gradients of pretrained models.

One training step of each model is recorded, as ATen ops and as whole layers. A sample of the cases is then judged on
correct kernels and on faulty ones. A false alarm is a case on which a judge does not pass a correct kernel. An escape
is a faulty kernel that a judge passes on every case of one model and dtype.

The kernels are model-labelled: a language model wrote them, and decided which are correct and which are faulty.
"""
