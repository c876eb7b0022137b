# A model that has seen few labels learns more from answers with a thumb up or down.
pipelines:
  first:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/labelled.csv
      columns: {prompt: message, completion: intent}
      system_prompt: You route an online shop's support messages. Answer with the intent alone.
    split: {validation: 0.25}
    train: {epochs: 4}
  thumbs:
    method: kto
    start_from: first
    data:
      source: examples/thumbs.csv  # add {feedback: true} for the scores that the endpoint collects
      columns: {prompt: message, completion: answer, label: thumb}
    split: {validation: 0.2}
    train: {epochs: 1}
