# Only `model` and `data.source` are required. Relative paths start at this file's folder.
pipelines:
  support:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/support.csv
      columns: {prompt: message, completion: intent}
      system_prompt: You route an online shop's support messages. Answer with the intent alone.
    train:
      epochs: 2
    gate:
      confidence: 0.95  # how sure it must be that the candidate beats the champion
      refresh: true     # once the data has grown by a tenth, a better mean that is provably not much worse will do
    gc:
      rollbacks: 10     # how many earlier champions stay on the disk
    # schedule: {cron: "0 3 * * 1", timezone: Europe/Lisbon}  # Mondays at 3:00, while `tunegate up` runs
