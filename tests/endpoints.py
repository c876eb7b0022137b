"""The endpoint on a real socket, in a thread of the test's process or as a command, with OpenAI's client."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Thread

import httpx
import openai
import torch
import uvicorn
from peft import PeftModel
from projects import NAME, wait_for
from transformers import AutoModelForCausalLM, AutoTokenizer

from tunegate.config.loading import Config
from tunegate.registry.registry import Registry
from tunegate.serving.app import EndpointApp
from tunegate.serving.follower import Follower
from tunegate.store.process import listen, url_of

FRUIT = "tell me about this apple"


@dataclass
class Served:
    url: str
    key: str = "none"
    said: list = field(default_factory=list)

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {self.key}"}, timeout=60)

    def ask(self, text=FRUIT, model=NAME, **options):
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        return self.client.chat.completions.create(model=model, messages=messages, **options)

    def say(self, text=FRUIT, **options):
        return self.ask(text, **options).choices[0].message.content

    def feedback(self, reply, **given):
        return self.http.post("/v1/feedback", json={"id": reply.id} | given)

    def wait_for_version(self, number, seconds=60):
        wait_for(lambda: self.ask(max_tokens=1).model == f"{NAME}@{number}", seconds)

    def metric(self, name):
        return sum(map(float, re.findall(rf"(?m)^tunegate_{name}\S* (\S+)$", self.http.get("/metrics").text)))


@contextmanager
def endpoint(project, key=None, names=None):
    config, listener = Config(project.config), listen()
    served = Served(url_of(listener), key or "none")
    followers = [Follower(config, name, served.url, served.said.append) for name in names or config.names]
    server = uvicorn.Server(uvicorn.Config(EndpointApp(followers, key).app(), log_level="error", log_config=None))
    thread = Thread(target=server.run, args=[[listener]])
    thread.start()
    try:
        wait_for(lambda: served.http.get("/health").json()["status"] != "starting", 120)
        yield served
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def endpoint_command(project, env=None):
    with project.start("endpoint", "--port", "0", env=env) as process:
        try:
            line = process.stdout.readline()
            assert "http://" in line, process.stderr.read()
            served = Served(re.search(r"http://[^/]+", line)[0], (env or {}).get("TUNEGATE_API_KEY", "none"))
            wait_for(lambda: served.http.get("/health", timeout=300).is_success, 300)
            yield served, process
        finally:
            process.kill()


class Reference:
    """A version under plain transformers and peft."""

    def __init__(self, project, number):
        mirror = Registry.of(project.pipeline())
        folder = mirror.folder(mirror.version(number))
        self.system_prompt, self.tokenizer = folder.report().system_prompt, AutoTokenizer.from_pretrained(folder.path)
        self.model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(folder.report().base.id), folder.path
        )

    def prompt(self, text):
        messages = [{"role": "system", "content": self.system_prompt}, {"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def write(self, text, limit):
        """The answer's text, and the log-probabilities of all tokens at each of its steps."""
        prompt = torch.tensor([self.prompt(text)])
        options = {"max_new_tokens": limit, "output_logits": True, "return_dict_in_generate": True}
        done = self.model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
        answer = self.tokenizer.decode(done.sequences[0, prompt.shape[1] :], skip_special_tokens=True)
        return answer.strip(), torch.cat(done.logits).log_softmax(-1)
