"""The names that exports give to the parts of a conversation. A new dialect is a word or a line here.

Names are compared without their case, spaces and underscores. Where a row has several, the earlier name counts.
"""

import re
import unicodedata
from functools import lru_cache


@lru_cache(maxsize=4096)
def squashed(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def plain(name: str) -> str:
    """A column's name without its case and spacing."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@lru_cache(maxsize=4096)
def words_in(name: str) -> list[str]:
    """The words of a name, in snake case or camel case."""
    return plain(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name)).split("_")


class Names:
    """A synonym table. With `Names(prompt="question query")`, a call with "Query" returns "prompt"."""

    def __init__(self, **spellings: str) -> None:
        self.meanings = {squashed(name): meaning for meaning, names in spellings.items() for name in names.split()}
        self._order = {name: at for at, name in enumerate(self.meanings)}
        self.among = lru_cache(maxsize=1024)(self._among)

    def __call__(self, name: object) -> str | None:
        return self.meanings.get(squashed(name)) if isinstance(name, str) and len(name) < 60 else None

    def _among(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """For each meaning, the names among these that have it."""
        found: dict[str, list[str]] = {}
        for name in sorted(filter(self, names), key=lambda name: self._order[squashed(name)]):
            found.setdefault(self.meanings[squashed(name)], []).append(name)
        return found


COLUMNS = Names(
    messages="messages conversations conversation dialogue dialog chat turns",
    prompt="prompt instruction question query problem user human request user_message user_input q",
    input="input inputs context",
    completion="completion output outputs answer response reply solution target assistant gpt bot a",
    system="system system_prompt system_message",
    history="history",
    reasoning="reasoning reasoning_content thinking",
    tools="tools functions",
    text="text content document",
    chosen="chosen preferred preferred_output chosen_response response_chosen accepted",
    rejected="rejected non_preferred_output dispreferred rejected_response response_rejected",
)
RARER_COLUMNS = Names(
    messages="contents chat_log transcript",
    prompt="input_text text_input",
    completion="output_text text_output generation",
    passage="passage passages paragraph paragraphs article story contexts background support "
    "documents retrieved_contexts ctxs schema",
    options="options choices answer_choices answer_options endings candidates",
    system="system_instruction system_instructions developer_message preamble",
    history="chat_history conversation_history previous_messages",
    tools="tool_config available_tools tool_definitions function_definitions function_declarations",
    rejected="rejected_messages",
)
"""These count only if no column in COLUMNS has their part."""
HINTS = Names(
    label="label labels category categories intent intents class topic topics tag tags team sentiment",
    completion="answers responses completions resolution summary highlights translation sql tgt target_text truth",
    prompt="dialogue dialog conversation chat transcript goal message body sentence sentence1 premise review comment "
    "tweet email ticket description utterance src source_text",
    input="subject headline hypothesis sentence2 details",
    reasoning="cot chain_of_thought thought thoughts reasoning thinking",
    guess="suggestion suggestions suggested prediction predictions predicted pred",
    chosen="good better best winner win positive pos right",
    rejected="bad worse worst loser lose negative neg incorrect wrong",
)
"""Names, and words in names, that only count where the column's content fits. A `guess` is a model's own answer."""
ABOUT_THE_ROW = re.compile(
    r"ids?|idx|index|uuid|url|source|title|date|time|timestamp|at|meta|metadata|language|lang|author|file|path"
    r"|users?|username|handle|by|annotator|model|version|license|hash|unnamed_\d+|index_level_\d+|"
)
"""The last word in the name of a column of metadata."""
OPTION = re.compile(r"(?:option|choice|answer|op)?([a-j])|(?:option|choice|ending|answer|ans|sol)(\d)")
"""The name of a column with one option of a multiple-choice question."""
RIGHT_OPTION = Names(completion="correct correct_answer correct_option answer_key gold label")

MARKS = Names(
    split="split data_split dataset_split",
    subset="set subset partition",
    is_test="is_test is_eval is_validation is_holdout holdout held_out test",
    is_train="is_train is_training",
    is_good="kto_tag sample_weight is_correct is_good is_desirable desirable thumbs_up liked helpful is_helpful",
    is_bad="is_bad is_wrong is_incorrect thumbs_down disliked",
    rating="feedback user_feedback thumbs thumb vote rating user_rating reward score",
    label="label correct correctness is_safe weight",
    flags="loss_mask loss_masks loss_weight loss_weights loss_flags train_mask train_on trainable train weights mask",
    calls="tool_calls tool_call function_call function_calls",
    media="image images image_0 image_1 image_url image_urls image_path image_file img picture photo screenshot "
    "audio audios audio_path video videos video_path",
)
"""Columns that are no part of the conversation, and that change what it means."""
SPLITS = Names(train="train training", test="test testing validation valid val dev eval evaluation holdout heldout")
VERDICTS = Names(
    good="true yes good up thumbs_up like liked correct chosen accepted positive helpful",
    bad="false no bad down thumbs_down dislike disliked incorrect wrong rejected negative unhelpful not_helpful",
)
REVIEWS = Names(
    good="accept approve approved valid verified reviewed pass passed ok keep final published success succeeded "
    "public active",
    bad="reject ignore ignored skip skipped invalid unverified unreviewed fail failed drop discard discarded draft "
    "pending deleted cancelled canceled declined denied flagged error needs_review in_review private internal note "
    "archived",
)
"""What a review says of a row. It may as well be said of the row's subject, so it is never acted on unasked."""
_RATINGS = re.compile(r"ratings?|score|stars?|votes?|reward|feedback|quality|grade|csat|satisfaction|helpfulness")
ENDINGS = Names(why="finish_reason stop_reason done_reason", cut="length max_tokens max_output_tokens content_filter")
"""The key that says why a model stopped, and its values for an answer that is not whole."""

ROLES = Names(
    system="system developer system_message",
    user="user human prompter customer client human_message",
    assistant="assistant gpt chatgpt bot model ai chatbot agent bard bing claude ai_message",
    call="function_call tool_call tool_use",
    tool="tool function observation function_response tool_response ipython function_call_output tool_result "
    "environment tool_message",
    reasoning="reasoning",
)
TURN_KEYS = Names(
    role="role from speaker author sender participant type",
    content="content value text parts message utterance body output",
    reasoning="reasoning_content reasoning thinking",
    refusal="refusal",
    calls="tool_calls function_call",
    call_id="tool_call_id tool_use_id call_id",
    name="name tool_name",
    trained="weight loss train loss_weight loss_mask loss_scale training trainable train_on_turn compute_loss learn",
    untrained="masked is_masked no_loss ignore_loss skip_loss ignore",
    label="label feedback rating thumbs",
    private="private is_private private_note is_private_note",
    public="public is_public",
    media="images image image_url audio audios video videos attachments files",
)
ABOUT_THE_LOSS = re.compile("(?<![a-z])(?:loss|mask|train|weight)|Loss|Mask|Train|Weight")
"""Matches the keys of a turn that cannot be ignored, even if they are not in TURN_KEYS."""
PARTS = Names(
    text="text input_text output_text summary_text",
    reasoning="thinking reasoning reasoning_content reasoning_text",
    call="tool_use tool_call function_call",
    result="tool_result tool_response function_response",
    media="image image_url inline_data file_data document video audio",
    nothing="cache_point redacted_thinking step_start",
)
"""The kinds of a content part, by its `type`, or else by its key."""
PART_KEYS = Names(
    text="text thinking reasoning value reasoning_text",
    name="name tool_name",
    arguments="arguments parameters args input",
    id="call_id tool_use_id tool_call_id id",
    result="content response output result json",
)
WRAPPERS = Names(
    inner="messages contents conversations conversation input choices candidates generations message output "
    "content body request response result input_body_json output_body_json"
)
"""The keys under which a logged request or response has its turns."""

MARKUPS = (
    r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>",
    r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n(.*?)<\|eot_id\|>",
    r"<start_of_turn>(\w+)\n(.*?)<end_of_turn>",
    r"<\|(system|user|assistant)\|>\n(.*?)(?:<\|end\|>|</s>)",
)
"""A turn in text that a chat template has laid out: its role, and its content."""
SEQUENCE_TOKEN = r"</?s>|<[be]os>|<\|(?:begin_of_text|end_of_text|endoftext|eot_id|im_end|end)\|>|<end_of_turn>"
TEMPLATED = re.compile(r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|(?:user|assistant)\|>|\[/?INST\]")
MEDIA_PLACEHOLDER = re.compile(r"<\|?(?:image|img|audio|video)(?:[_ ]\d+|_pad)?\|?>")
STANDS_FOR_MEDIA = re.compile(r"\A<(?:image|audio|video)>|<(?:image|audio|video)>\Z|<img>[^<]+\.\w+</img>")
"""Matches a prompt that is about a picture or a sound, whatever the columns say."""


@lru_cache(maxsize=4096)
def is_rating(name: str) -> bool:
    return any(map(_RATINGS.fullmatch, words_in(name)[-2:])) and not ABOUT_THE_ROW.fullmatch(words_in(name)[-1])


def is_about_the_row(name: str) -> bool:
    """Whether a name is one of metadata, such as an id, an author or a split."""
    last = next(reversed(words_in(name)), "")
    return bool(ABOUT_THE_ROW.fullmatch(last) or ABOUT_THE_ROW.fullmatch(plain(name))) or MARKS(name) in (
        "split",
        "subset",
        "is_test",
        "is_train",
    )


@lru_cache(maxsize=4096)
def is_numbering(name: str) -> bool:
    """Whether 0 and 1 under this name are ids or positions. "flagged_by_user" is a flag, though."""
    return is_about_the_row(name) and "by" not in words_in(name)[:-1]
