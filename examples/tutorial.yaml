pipelines:
  shop:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/exports  # every file in this folder
      columns: {prompt: message, completion: intent}
      system_prompt: Answer with the intent of the customer's message.
    split: {validation: 0.2}
    endpoint: {log: true}
