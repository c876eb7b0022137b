# A judge decides whether the candidate's answers are better. Any OpenAI-compatible server can be the judge.
pipelines:
  replies:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      source: examples/replies.csv
      columns: {prompt: message, completion: reply}
      system_prompt: You answer an online shop's customers.
    train: {epochs: 2}
    gate:
      metric: judge
      judge:
        url: http://127.0.0.1:8080/v1  # a hosted one also needs key_env
        model: judge
        rubric: examples/rubric.md
        max_tokens: 200
