# A model learns from a reward to answer with the order number alone. It never sees an answer to imitate.
pipelines:
  orders:
    method: grpo
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/orders.csv
      columns: {prompt: message, completion: order}
    split: {validation: 0.2}
    train:
      reward: examples/rewards.py:order_number
      max_new_tokens: 16
      batch_size: 2  # prompts, with 8 rollouts each
      max_steps: 40
      learning_rate: 0.001
    gate:
      checks:  # what a model that games the reward would fail
        - {metric: exact_match, max_regression: 0}
        - {metric: stop_rate, max_regression: 0.1}
