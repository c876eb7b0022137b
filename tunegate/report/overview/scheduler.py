"""What the pages ask of the Prefect server of `tunegate up`. Its client library would take seconds to import."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx

from tunegate.errors import InputError
from tunegate.store.process import Addresses

_ASKING_SECONDS, _STARTING_SECONDS = 1, 30
_UNFINISHED = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}
_HTTP = httpx.Client(trust_env=False, verify=False)  # it is plain HTTP on loopback, and certificates are slow to load


class Deployment(NamedTuple):
    id: str
    url: str
    is_paused: bool


@dataclass(frozen=True)
class Scheduler:
    addresses: Addresses

    def deployments(self, seconds: float = _ASKING_SECONDS) -> dict[str, Deployment]:
        """The one that trains, by the pipeline's name. Empty while the server does not answer."""
        try:
            found = self._post("deployments/filter", seconds, flows={"name": {"any_": ["finetune"]}})
        except httpx.HTTPError:
            return {}
        return {
            each["name"]: Deployment(
                id=each["id"],
                url=f"{self.addresses.prefect_pages}/deployments/deployment/{each['id']}",
                is_paused=each["paused"] or not all(own["active"] for own in each["schedules"]),
            )
            for each in found
        }

    def start(self, name: str, occasion: str) -> None:
        """Start a run, unless one has started or a person has asked for one already."""
        if not (deployment := self.deployments(_STARTING_SECONDS).get(name)):
            raise InputError(f"Prefect does not have {name} yet. Try again in a moment.")
        wanted = {"deployment_id": {"any_": [deployment.id]}, "state": _UNFINISHED}
        runs = self._post("flow_runs/filter", _STARTING_SECONDS, flow_runs=wanted)
        if all(each["state_type"] == "SCHEDULED" and each["auto_scheduled"] for each in runs):
            self._post(
                f"deployments/{deployment.id}/create_flow_run", _STARTING_SECONDS, parameters={"reason": occasion}
            )

    def _post(self, path: str, seconds: float, **body: Any) -> Any:
        return _HTTP.post(f"{self.addresses.prefect}/api/{path}", json=body, timeout=seconds).raise_for_status().json()
