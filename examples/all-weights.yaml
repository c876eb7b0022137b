# Trains all the weights, so that a version is a full model and needs no base.
pipelines:
  support:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/support.csv
      columns: {prompt: message, completion: intent}
      system_prompt: You route an online shop's support messages. Answer with the intent alone.
    train:
      epochs: 2
      lora: false
      saved_precision: bf16  # half the disk
    gc:
      keep: 1
      rollbacks: 3  # how many earlier champions stay on the disk
