# Tries four learning rates, stops the worse ones early, and sends the best to the gate.
pipelines:
  support:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/support.csv
      columns: {prompt: message, completion: intent}
      system_prompt: You route an online shop's support messages. Answer with the intent alone.
    train:
      epochs: 2
      candidates:
        - {learning_rate: 0.000002}
        - {learning_rate: 0.00002}
        - {learning_rate: 0.002}
        - {learning_rate: 0.2}
