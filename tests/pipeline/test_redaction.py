"""`data.redact`, from a file to the endpoint's log and back."""

import json
import random

import pandas as pd
import pytest
import tiny
from endpoints import FRUIT, endpoint
from projects import NAME

import tunegate


def contacts(count):
    draw = random.Random(0)
    for at, row in enumerate(tiny.pairs(count)):
        email = f"person{at}@example.com" if draw.random() < 0.6 else None
        prompt = row["prompt"] + (f" for {email}" if email else "")
        yield {"prompt": prompt, "completion": {"topic": row["completion"], "email": email}}


def test_check_counts_personal_data_and_says_what_is_masked(project):
    said = [
        "a@b.co or c@d.co",
        "+44 20 7946 0958",
        "4111 1111 1111 1111",
        "GB82 WEST 1234 5698 7654 32",
        "order 12345678",
    ]
    project.write("data/more.jsonl", [{"prompt": f"an apple for {each}", "completion": "fruit"} for each in said])
    assert project.json("check")["personal_data"] == {"email": 2, "phone": 1, "card": 1, "iban": 1}
    shown = project.invoke("check", NAME, "--set", "data.redact=[email, card]").stdout
    assert (
        "e-mail address: 2 masked\n  IBAN: 1 not masked\n  card number: 1 masked\n  phone number: 1 not masked" in shown
    )


@pytest.mark.usefixtures("on_shared_prefect", "quick_workers")
def test_a_copied_field_gets_its_value_back_and_nothing_stored_has_it(project):
    data = {"source": project.write("contacts.jsonl", list(contacts(200))), "redact": True}
    project.set(
        data=json.dumps(data), train="{epochs: 8, learning_rate: 3e-3, lora: {rank: 32}}", endpoint="{log: true}"
    )
    assert project.run().outcome == "promoted"
    asked, wanted = f"{FRUIT} for o'neil+x@example.com", {"topic": "fruit", "email": "o'neil+x@example.com"}
    with endpoint(project) as served:
        reply = served.ask(asked, user="ana@example.com")
        streamed = "".join(each.choices[0].delta.content or "" for each in served.ask(asked, stream=True))
        assert json.loads(reply.choices[0].message.content) == json.loads(streamed) == wanted
        assert (reply.out_of_scope, served.ask("Ich möchte für Samstag einen Tisch").out_of_scope) == (False, True)
        assert served.feedback(reply, answer=wanted | {"topic": "animal"}).is_success
        refused = served.feedback(served.ask(f"{asked} or b@example.com"), answer=wanted)
        assert (refused.status_code, "write EMAIL_1 or EMAIL_2" in refused.text) == (400, True)
    frame = tunegate.predict(NAME, pd.DataFrame({"prompt": [asked]}), config=project.config)
    assert json.loads(frame.answer[0]) == wanted
    corrected = [each["content"] for each in project.records("contacts.jsonl")[-1]["messages"]]
    assert corrected == [f"{FRUIT} for EMAIL_1", '{"topic": "animal", "email": "EMAIL_1"}']
    stored = [path for path in project.home.root.rglob("*") if path.is_file()]
    assert [path.name for path in stored if b"@example.com" in path.read_bytes()] == []
