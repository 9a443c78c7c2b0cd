# Distillation together with the student's optimiser and head. The rates suit BitFit, not full tuning.
distill.tau: {low: 0.5, high: 0.95}
distill.temperature: {low: 0.5, high: 8, log: true}
distill.weight: {low: 0.05, high: 8, log: true}
distill.ramp_epochs: {low: 0, high: 3}
student.learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
student.batch_size: [16, 32, 64]
student.dropout: {low: 0, high: 0.6}
student.head: [linear, mlp]
