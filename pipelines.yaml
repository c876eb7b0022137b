# Only `data.source` is required, and a `model` to fine-tune. Relative paths start at this file's folder.
pipelines:
  tickets:                # turns a support message into JSON
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/tickets.jsonl
      columns: {prompt: message, completion: ticket}
    split: {validation: 0.2}
    train: {epochs: 2, batch_size: 4}
    # schedule: {cron: "0 3 * * 1", timezone: Europe/Lisbon}  # Mondays at 3:00, while `tunegate up` runs
  support:                # tells its intent
    method: classify
    data:
      source: examples/support.csv
      columns: {prompt: message, completion: intent}
    gate:
      confidence: 0.95    # how sure it must be that the candidate beats the champion
      refresh: true       # once the data has grown by a tenth, a better mean that is provably not much worse will do
