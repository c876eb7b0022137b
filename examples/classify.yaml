# Routes messages with a small classifier, which trains in seconds and says when a message is out of scope.
pipelines:
  route:
    method: classify
    data:
      source: examples/support.csv
      columns: {prompt: message, completion: intent}
