"""Notices when more of the champion's requests are out of scope than chance explains, and tells people once.

The latest requests are tested against the highest share that a version may flag of its held-out rows. The test is made
again and again, so its level is strict. The count needs no traffic log, and outlasts a restart.
"""

from scipy.special import bdtrc

from tunegate import notify
from tunegate.answers.calibration import MOST_FALSE_ALARMS
from tunegate.config.schema import Pipeline
from tunegate.store.endpoint import RecentScope
from tunegate.store.home import Home

_WINDOW, _FEWEST = 200, 20
_RISEN, _STILL_RISEN = 1e-4, 0.2
"""The p-values that raise the alarm and that keep it raised. Between them it does not flicker."""


class ScopeWatch:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._home = pipeline, Home.of(pipeline)
        self._recent = self._posted = RecentScope.of(self._home)

    def count(self, version: int, is_out_of_scope: bool | None) -> None:
        if is_out_of_scope is None:
            return
        before = self._recent if self._recent and self._recent.version == version else RecentScope(version=version)
        flags = (before.flags + str(int(is_out_of_scope)))[-_WINDOW:]
        chance = bdtrc(flags.count("1") - 1, len(flags), MOST_FALSE_ALARMS)
        has_risen = len(flags) >= _FEWEST and chance < (_STILL_RISEN if before.has_risen else _RISEN)
        self._recent = RecentScope(version=version, flags=flags, has_risen=has_risen)

    def post(self) -> None:
        """Write the file that `status` and the overview read, and send a notification if the share has just risen."""
        before, now = self._posted, self._recent
        if now is None or now == before:
            return
        self._posted = now
        if now.has_risen and not (before and before.has_risen and before.version == now.version):
            notify.send(self._pipeline.notify, self._pipeline.name, "out_of_scope", str(now))
        now.write(self._home.recent_scope)
