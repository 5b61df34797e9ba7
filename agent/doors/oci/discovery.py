"""Finds out what the agent is not told without NRI: which containers exist, and which have ended."""

import contextlib
import os

from agent import files
from agent.cgroups import paths
from agent.cgroups.tree import CPUS, MEMS
from agent.doors.oci import pod_lookup
from agent.engine.core import Engine
from agent.hooks import relay_control
from agent.hooks.oci import bundles, spec_json, translate
from agent.hooks.oci.spec_json import Table
from agent.listing import from_bundles
from agent.placement.records import NRI, OCI, STARTED, Grant
from agent.workload import Container


class Discovery:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._tree = engine, engine.view.tree
        self._run_dir = engine.view.paths.run_dir
        self._swept = False
        self._unfinished = True  # a look, perhaps an earlier agent's, may have left missed containers

    @property
    def in_use(self) -> bool:
        return self._has(bundles.IN_USE) or self._has(bundles.MISSED)

    @property
    def nri_is_up(self) -> bool:
        return relay_control.is_connected(self._run_dir)

    def catch_up(self) -> None:
        """Before any event, through either door."""
        self._unfinished = self._unfinished and self._has(bundles.TAKEN)
        missed = self._unfinished or self._has(bundles.MISSED)
        if missed or (OCI not in self._engine.view.ledger.node_state.doors and self._has(bundles.IN_USE)):
            self.look()

    def look(self) -> None:
        """Releases what has ended, and adopts what runs without a grant."""
        engine = self._engine
        if not self._has(bundles.IN_USE):
            with contextlib.suppress(OSError):
                files.replace(os.path.join(self._run_dir, bundles.IN_USE), "")
        self.sweep(everything=True)
        self._unfinished = True
        missed = bundles.missed(self._run_dir)
        by_nri = self.nri_is_up
        known = bundles.known_to_runtimes(engine.view.paths.host_root)
        folders = {key: folder for key, folder in known.items() if not self._is_being_created(key)} | missed
        nri_lists_pods = by_nri and engine.view.ledger.node_state.synchronized

        def is_wanted(container: Container, spec: Table) -> bool:
            if container.pod.standalone:
                return container.id in missed or _is_ours(container, spec)
            return not nri_lists_pods

        running = from_bundles.running(self._tree, folders, is_wanted)
        found = [self._completed(each, folders[each.id], by_nri) for each in running]
        engine.write_updates(engine.adopt(found), also_by_nri=by_nri)
        bundles.forget_missed(self._run_dir)

    def unknown_standalone(self) -> list[Container]:
        """For NRI's first list, which has only Kubernetes' containers and must not take the others' CPUs."""
        view = self._engine.view
        if NRI in view.ledger.node_state.doors or not self.in_use:
            return []
        folders = bundles.known_to_runtimes(view.paths.host_root)
        unknown = {key: folder for key, folder in folders.items() if key not in view.ledger.grants.rows}
        running = from_bundles.running(
            self._tree, unknown, lambda it, spec: it.pod.standalone and _is_ours(it, spec)
        )
        return [self._completed(each, folders[each.id], by_nri=True) for each in running]

    def sweep(self, *, everything: bool = False) -> None:
        """CRI-O deletes a container long after its end, and a poststop hook may never run."""
        grants = self._engine.view.ledger.grants
        among = grants.rows if everything or not self._swept else grants.pinned
        self._swept = True
        for grant in [grant for grant in among.values() if grant.oci and grant.phase == STARTED]:
            if self._tree.version and not self._tree.threads(grant.workload_cgroup):
                self.release(grant)

    def sweep_ended_pods(self) -> None:
        """While the relay is away. Otherwise the pods that take their place would crowd the shared pool."""
        if self.nri_is_up:
            return
        tree = self._tree
        for grant in list(self._engine.view.ledger.grants.rows.values()):
            if not tree.exists(grant.pod_cgroup) and tree.exists(paths.kubepods(grant.pod_cgroup)):
                self.release(grant)

    def release(self, grant: Grant) -> None:
        if grant.standalone:  # there is no pod to keep its CPUs for
            self._engine.remove_pod(grant.container.pod)
        else:
            self._engine.remove(grant.id)
        if self._engine.view.has_pending_updates and self.nri_is_up:
            self._engine.write_updates(self._engine.take_pending_updates(), also_by_nri=True)

    def _is_being_created(self, container_id: str) -> bool:
        """The wrapper is still at work on such a container."""
        grant = self._engine.view.ledger.grants.rows.get(container_id)
        return grant is not None and grant.oci and grant.phase != STARTED

    def _completed(self, found: Container, bundle: str, by_nri: bool) -> Container:
        if found.id not in self._engine.view.ledger.grants.rows:
            found = pod_lookup.completed(
                found, bundle, self._engine.view.config, nri_is_up=by_nri, adopting=True
            )
            # An update may have changed what its user first named.
            cpus, mems = (self._tree.mask(found.cgroup, name) for name in (CPUS, MEMS))
            found = found._replace(named_cpus=found.named_cpus and cpus, named_mems=found.named_mems and mems)
        return found._replace(oci=found.pod.standalone or not by_nri)

    def _has(self, name: str) -> bool:
        return os.access(f"{self._run_dir}/{name}", os.F_OK)  # os.path.exists raises and catches


def _is_ours(found: Container, spec: Table) -> bool:
    """Podman's, and any that came through this door. Docker's are not bayplan's to move."""
    hooks = spec_json.get_table(spec, "hooks").get("createRuntime") or ()
    has_hook = "bayplan-hook" in str(hooks)
    return from_bundles.is_podmans(found) or translate.is_marked(found.id, spec) or has_hook
