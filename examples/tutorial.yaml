pipelines:
  shop:
    method: classify
    data:
      source: examples/exports  # every file in this folder
      columns: {prompt: message, completion: intent}
    split: {validation: 0.2}
    endpoint: {log: true}
