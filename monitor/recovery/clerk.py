"""Writes down what recovery does: the ledger, each incident's folder, and its event."""

import logging
import shlex
from dataclasses import replace

from evenkeel.monitor.common.run_folder import RunFolder
from evenkeel.monitor.journal.events import Incident, Publish
from evenkeel.monitor.recovery.incident_store import Dossier, write_dossier
from evenkeel.monitor.recovery.state import RecoveryState

_log = logging.getLogger("evenkeel")


class Clerk:
    """Works where the run folder is. A full disk costs the paperwork, never the recovery."""

    def __init__(self, folder: RunFolder, publish: Publish) -> None:
        self._folder = folder
        self._publish = publish

    def keep(self, ledger: RecoveryState) -> None:
        try:
            ledger.save(self._folder.ledger)
        except OSError as error:
            _log.warning("Could not write %s: %s", self._folder.ledger, error.strerror)

    def file(self, dossier: Dossier) -> Incident:
        """Number the incident, write its folder and publish it."""
        incident = dossier.incident
        try:
            incident = incident.model_copy(update={"number": self._folder.claim_incident()})
            if dossier.exhibits and self._folder.job.exists():
                run = shlex.quote(str(self._folder.path))
                incident.message += f"\nTo reproduce: evenkeel replay {run} {incident.number}"
            write_dossier(self._folder, replace(dossier, incident=incident))
        except OSError as error:
            incident.message += f"\nThe incident's folder could not be written: {error.strerror}."
        self._publish(incident)
        return incident
