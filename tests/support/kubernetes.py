"""A real Kubernetes API server and its controllers on loopback, with the MPI operator's resource definition.

There is no operator and no kubelet. `Namespace` does their part, as far as the tests need it.
"""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from copy import deepcopy

from support.data import public_data
from support.processes import free_ports, program, running, wait_until, wait_until_ready

_CONTROLLERS = (
    "job-controller,resourcequota-controller,serviceaccount-controller,garbage-collector-controller"
)


def kubectl(config, *arguments, given=None, check=True):
    command = [program("kubectl"), "--kubeconfig", config, "--cache-dir", config.parent / "cache", *arguments]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), done.stderr
    return done


@contextmanager
def api_server(folder):
    """Yields the path of its kubeconfig."""
    definition = public_data("mpi-operator") / "crd.yaml"
    (client, peer, port), token = free_ports(3), secrets.token_hex()
    key, config, etcd_url = folder / "accounts.key", folder / "kubeconfig", f"http://127.0.0.1:{client}"
    subprocess.run([program("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
    settings = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))
    etcd = [program("etcd"), f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"]
    etcd += [
        f"--initial-advertise-peer-urls=http://127.0.0.1:{peer}",
        f"--initial-cluster=default=http://127.0.0.1:{peer}",
    ]
    api = [program("kube-apiserver"), f"--etcd-servers={etcd_url}", f"--cert-dir={folder}"]
    api += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"]
    api += [
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--endpoint-reconciler-type=none",
    ]
    api += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
    api += ["--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=10.0.0.0/24"]
    manager = [program("kube-controller-manager"), f"--kubeconfig={config}", f"--controllers={_CONTROLLERS}"]
    manager += ["--leader-elect=false", "--secure-port=0"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "servers.log").open("w"))
        servers = [stack.enter_context(running(command, stdout=log)) for command in (etcd, api)]
        wait_until_ready(
            lambda: kubectl(config, "get", "--raw", "/readyz", check=False).stdout == "ok",
            folder / "servers.log",
            *servers,
        )
        kubectl(config, "create", "--filename", definition)
        wait_until(
            lambda: (
                "mpijobs" in kubectl(config, "get", "--raw", "/apis/kubeflow.org/v2beta1", check=False).stdout
            )
        )
        # Only now, since the garbage collector looks for new kinds of object just twice a minute.
        stack.enter_context(running(manager, stdout=log))
        yield config


class Namespace:
    """A new namespace that enforces the Pod Security level `restricted`, and has a quota of requests and limits."""

    def __init__(self, config):
        self.config, self.name = config, f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}}
        )
        hard = {"requests.cpu": 100, "limits.cpu": 100, "requests.memory": "400Gi", "limits.memory": "400Gi"}
        self.create(
            {
                "apiVersion": "v1",
                "kind": "ResourceQuota",
                "metadata": {"name": "team"},
                "spec": {"hard": hard},
            }
        )
        wait_until(lambda: self.get("serviceaccounts") and self.get("quota/team")["status"].get("used"))

    def kubectl(self, *arguments, **options):
        return kubectl(self.config, "--namespace", self.name, *arguments, **options)

    def create(self, manifest, **options):
        return self.kubectl("create", "--filename", "-", given=manifest, **options)

    def get(self, what, *options):
        """Return an object for `KIND/NAME`, and a list for `KIND`."""
        found = json.loads(self.kubectl("get", what, *options, "--output", "json").stdout)
        return found.get("items", found)

    def set_status(self, what, status):
        self.kubectl(
            "patch", what, "--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})
        )

    def set_condition(self, name, kind, reason):
        self.set_status(
            f"mpijob/{name}", {"conditions": [{"type": kind, "status": "True", "reason": reason}]}
        )

    def start(self, name):
        """Create the workers' pods and the launcher's Job, as the operator does."""
        mpijob = self.get(f"mpijob/{name}")
        spec, owner = mpijob["spec"], {key: mpijob[key] for key in ("apiVersion", "kind")}
        owners = [owner | {"name": name, "uid": mpijob["metadata"]["uid"], "controller": True}]
        worker, items = _as_operator_makes(spec, "Worker", name), []
        for number in range(spec["mpiReplicaSpecs"]["Worker"]["replicas"]):
            metadata = worker["metadata"] | {"name": f"{name}-worker-{number}", "ownerReferences": owners}
            items.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": worker["spec"]})
        job = {
            "template": _as_operator_makes(spec, "Launcher", name),
            "backoffLimit": spec["runPolicy"]["backoffLimit"],
        }
        metadata = {"name": f"{name}-launcher", "ownerReferences": owners}
        items.append({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job})
        self.create({"apiVersion": "v1", "kind": "List", "items": items})

    def launcher_pods(self, name):
        return self.get("pods", f"--selector=batch.kubernetes.io/job-name={name}-launcher")

    def end_launcher(self, name, exit_code, **status):
        """Report that the launcher's container has exited, as a kubelet does. Return the name of its pod."""
        (pod,) = wait_until(
            lambda: [p for p in self.launcher_pods(name) if p["status"]["phase"] == "Pending"]
        )
        container = {"name": "launcher", "image": "any", "imageID": "", "ready": False, "restartCount": 0}
        container["state"] = {"terminated": {"exitCode": exit_code, "message": "its last words"}}
        status |= {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [container]}
        self.set_status(f"pod/{pod['metadata']['name']}", status)
        return pod["metadata"]["name"]


def _as_operator_makes(spec, role, name):
    replica = spec["mpiReplicaSpecs"][role]
    template = deepcopy(replica["template"])
    template["metadata"]["labels"]["training.kubeflow.org/job-name"] = name
    pod = template["spec"]
    pod["restartPolicy"] = replica["restartPolicy"]
    pod["volumes"].append({"name": "ssh-auth", "secret": {"secretName": f"{name}-ssh"}})
    pod["containers"][0]["volumeMounts"].append({"name": "ssh-auth", "mountPath": spec["sshAuthMountPath"]})
    return template
