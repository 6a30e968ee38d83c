"""Turns records into footprints, and counts each one that cannot be checked."""

from msgspec.structs import replace

from keyengine.audit.report import Audit
from keyengine.engine import KeyEngine
from keyengine.errors import KeyEngineError, LogError, RequestError, quote
from keyengine.logs import LogEntry
from keyengine.logs.footprint import Footprint, Footprinter, Settings

_MOST_ERRORS = 20
_NODES_CONFIG = "the config that keyengine.write_config wrote on its nodes"


class Intake:
    def __init__(self, engine: KeyEngine, result: Audit, *, any_namespace: bool) -> None:
        self._footprinter = Footprinter(engine)
        self._result = result
        self._any_namespace = any_namespace
        self._namespace = None if any_namespace else engine.namespace_id
        self._settings = None if any_namespace else self._footprinter.settings
        self._reported: set[str] = set()
        self.earlier = 0  # records in older files, which were not given

    def footprint(self, entry: LogEntry) -> Footprint | None:
        """None if `entry` is no request, or cannot be checked."""
        if entry.dropped:
            self._note_gap(entry)
            return None
        result = self._result
        result.requests += 1
        try:
            if entry.namespace is not None and entry.namespace != self._namespace:
                self._adopt_namespace(entry.namespace)
            footprint = self._read(entry)
            if footprint.settings != self._settings:
                self._adopt_settings(footprint.settings)
        except (RequestError, LogError) as error:
            result.refused[error.reason] = result.refused.get(error.reason, 0) + 1
            self._report(entry, error)
            return None
        return footprint

    def _read(self, entry: LogEntry) -> Footprint:
        if entry.keyed is None:
            return self._footprinter.of(entry.request)
        if entry.keyed.footprint is None:
            reason = entry.keyed.refusal
            raise LogError(f"its node could not key the request ({quote(reason)})", reason=reason)
        return entry.keyed.footprint

    def _adopt_namespace(self, namespace: str) -> None:
        if self._namespace is None:
            self._namespace = namespace
            return
        whose = "the log's first" if self._any_namespace else "the config's"
        raise LogError(
            f"the request was served under the namespace {quote(namespace)}, and {whose} is "
            f"{quote(self._namespace)}. Audit each deployment's log with {_NODES_CONFIG}. Legacy "
            "keys name no revision or weight version, so two that share a store serve each "
            "other's KV",
            reason="other_namespace",
        )

    def _adopt_settings(self, found: Settings) -> None:
        wanted = self._footprinter.settings
        for name in ("chunk_size", "lookahead", "legacy_path", "legacy_schema"):
            if getattr(found, name) != getattr(wanted, name):
                raise LogError(
                    f"the record holds keys only, made with {name.replace('legacy_', 'legacy.')} "
                    f"= {quote(getattr(found, name))}, and the audit has "
                    f"{quote(getattr(wanted, name))}; give {_NODES_CONFIG}",
                    reason="other_settings",
                )
        if self._settings is not None:
            raise LogError(
                "its keys are of another namespace than those of the other records; to audit "
                f"whole and keys-only records together, give {_NODES_CONFIG}",
                reason="other_namespace",
            )
        self._settings = replace(wanted, namespace=found.namespace)

    def _note_gap(self, entry: LogEntry) -> None:
        # Every log starts and ends somewhere. What it lacks in between is a loss.
        if entry.gap == "earlier":
            self.earlier += entry.dropped
        elif entry.gap != "unclosed":
            self._result.dropped += entry.dropped
            self._report(entry, entry.error or LogError("requests are missing", reason="gap"))

    def _report(self, entry: LogEntry, error: KeyEngineError) -> None:
        """The first few problems, and the first of each kind. A wrong config is named once."""
        errors = self._result.errors
        is_new = error.reason not in self._reported
        has_room = len(errors) < (2 * _MOST_ERRORS if is_new else _MOST_ERRORS)
        if not has_room:
            return
        is_mismatch = error.reason in ("other_namespace", "other_settings")
        if not (is_mismatch and any(each.endswith(str(error)) for each in errors)):
            self._reported.add(error.reason)
            errors.append(f"{entry.where}: {error}")
