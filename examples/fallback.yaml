# An application calls a large model. `route` stands between them, learns from its answers, and takes over what it can.
pipelines:
  route:
    method: classify
    data:
      source: {traffic: true}
      redact: true
    endpoint:
      fallback:
        url: http://127.0.0.1:8000/v1  # a hosted one also needs key_env
        model: large
        max_disagreement: 0.1          # the example's few requests could not prove the default of 0.05
        prices: {input: 2.5, output: 10}
  large:  # plays the large model, so that the example needs no account
    method: classify
    data:
      source: examples/support.csv
      columns: {prompt: message, completion: intent}
