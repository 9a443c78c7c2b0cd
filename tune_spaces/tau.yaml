# How much the gate matters. With two classes, 0.5 lets every row through.
distill.tau: [0.5, 0.6, 0.7, 0.8, 0.9, 0.95]
