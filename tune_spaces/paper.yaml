# The four settings of the paper's distillation, for which it states no values.
distill.tau: {low: 0.5, high: 0.95}
distill.temperature: {low: 1, high: 4, log: true}
distill.weight: {low: 0.1, high: 2, log: true}
distill.ramp_epochs: {low: 0, high: 3}
