# A student learns from messages that have no labels. Any OpenAI-compatible server can be its teacher.
# So that the example needs no other, the teacher is a model that is tuned first, on other messages.
defaults:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    system_prompt: You route an online shop's support messages. Answer with the intent alone.
pipelines:
  teacher:
    data:
      source: examples/labelled.csv
      columns: {prompt: message, completion: intent}
    train: {epochs: 3}
  student:
    data:
      source: examples/unlabelled.csv
      columns: {prompt: message}
      teacher: {url: "http://127.0.0.1:8000/v1", model: teacher}  # a hosted one also needs key_env
    split: {validation: 0.2}
    train: {epochs: 3}
