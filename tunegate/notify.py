"""Tells people what has happened, through the Apprise URLs in the environment."""

import logging
import os
from typing import TYPE_CHECKING

from tunegate.config.unattended import News, Notify
from tunegate.errors import InputError, explained
from tunegate.wording import printable, unquoted

if TYPE_CHECKING:
    from apprise import Apprise

logger = logging.getLogger(__name__)
_TONES = {"promoted": "success", "failed": "failure"} | dict.fromkeys(
    ("rejected", "rolled_back", "out_of_scope", "bound_broken"), "warning"
)


def check(settings: Notify | None) -> None:
    """Validate the settings up front, so that a bad URL is reported before a notification is due."""
    if settings:
        _recipients(settings)


def send(settings: Notify | None, name: str, news: News, text: str, link: str | None = None) -> bool:
    """Send a notification if it is wanted. A failure to send is logged, and makes the result False."""
    if not settings or news not in settings.events:
        return True
    title = f"tunegate: {name} {news.replace('_', ' ')}"
    body = "\n".join(filter(None, [printable(unquoted(text)), link]))
    try:
        if _recipients(settings).notify(body, title, _TONES.get(news, "info"), body_format="text"):
            return True
        logger.warning("A notification was not delivered. Check the URLs in %s.", settings.url_env)
    except Exception as error:
        logger.warning("No notification was sent. %s", explained(error))
    return False


def _recipients(settings: Notify) -> "Apprise":
    from apprise import Apprise

    urls = os.environ.get(settings.url_env, "").strip()
    recipients = Apprise()
    if not urls:
        raise InputError(f"notify: {settings.url_env} is not set. Put one or more Apprise URLs in it.")
    if not recipients.add(urls):
        raise InputError(f"notify: {settings.url_env} holds something that is not an Apprise URL.")
    return recipients
