"""Runs a namespace's pods as their specs say, in place of a kubelet and a container runtime.

Each container gets its arguments, variables, mounts, user and capabilities, and each pod a network
namespace and the names that the Services give. This machine's /usr stands in for the image.
"""

import base64
import itertools
import json
import os
import re
import signal
import ssl
import stat
import subprocess
import urllib.request

from cluster import GATEWAY, PROGRAMS, run, wait_until

_ADDRESSES = (f"10.1.1.{n}" for n in itertools.count(1))
_UNITS = {"Mi": 1 << 20, "Gi": 1 << 30}
# The pods' servers in deploy/helm/examples.
_OUTSIDE = f"127.0.0.1 localhost\n{GATEWAY} etcd.example s3.example sts.example\n"


def size(quantity):
    return int(quantity[:-2]) * _UNITS[quantity[-2:]]


def selects(labels, pod):
    return labels.items() <= pod.metadata["labels"].items()


class Kubelet:
    def __init__(self, namespace, folder):
        self.namespace, self.folder = namespace, folder
        self.pods, self._devices = {}, {}

    def settle(self):
        """Returns once the controllers have all the pods that they want, current and ready."""
        try:
            wait_until("every pod is ready", self._turn)
        except AssertionError as error:
            events = self.namespace.kubectl("get", "events", "--field-selector=type=Warning")
            logs = (f"{name}:\n{pod.log()}" for name, pod in self.pods.items())
            raise AssertionError("\n".join([str(error), events, *logs])) from None

    def close(self):
        for pod in self.pods.values():
            pod.stop(signal.SIGKILL)
        for device in self._devices.values():
            os.close(device)

    def _turn(self):
        kinds = "pods,services,secrets,configmaps,pvc,statefulsets,daemonsets,deployments"
        found = self.namespace.get(kinds)["items"]
        self.objects = {(one["kind"], one["metadata"]["name"]): one for one in found}
        wanted = {one["metadata"]["name"]: one for one in found if one["kind"] == "Pod"}
        for name, pod in list(self.pods.items()):
            if name not in wanted or wanted[name]["metadata"]["uid"] != pod.metadata["uid"]:
                assert self.pods.pop(name).stop(signal.SIGTERM) == 0, pod.log()
        self.pods |= {name: Pod(self, one) for name, one in wanted.items() if name not in self.pods}
        services = [one for one in found if one["kind"] == "Service"]
        for pod in self.pods.values():
            pod.metadata = wanted[pod.name]["metadata"]
        for pod in self.pods.values():
            pod.refresh(_OUTSIDE + "".join(self._names(pod, services)))
        for pod in self.pods.values():
            pod.keep_running()
        return all(map(_is_rolled_out, found)) and all(pod.is_ready for pod in self.pods.values())

    def _names(self, asker, services):
        for service, pod in itertools.product(services, self.pods.values()):
            spec, name = service["spec"], service["metadata"]["name"]
            domain = f"{name}.{self.namespace.name}.svc.cluster.local"
            is_published = pod.is_ready or spec.get("publishNotReadyAddresses")
            is_far = spec["internalTrafficPolicy"] == "Local" and pod.host != asker.host
            if not selects(spec["selector"], pod) or not is_published or is_far:
                continue
            assert all(pod.port(port["targetPort"]) == port["port"] for port in spec["ports"])
            if spec["clusterIP"] != "None":
                yield f"{pod.address} {domain}\n"
            elif pod.spec.get("subdomain") == name:
                yield f"{pod.address} {pod.spec['hostname']}.{domain}\n"

    def claim(self, name):
        """A folder, or a device's number."""
        claim = self.objects["PersistentVolumeClaim", name]
        path = self.folder / claim["metadata"]["uid"]
        if claim["spec"]["volumeMode"] == "Filesystem":
            path.mkdir(exist_ok=True)
            return path
        if path not in self._devices:
            path.touch()
            os.truncate(path, size(claim["spec"]["resources"]["requests"]["storage"]))
            device = run("losetup", "--find", "--show", path).strip()
            self._devices[path] = os.open(device, os.O_RDONLY)
            # It goes once it is closed, even if the tests are killed.
            run("losetup", "--detach", device)
        return os.stat(self._devices[path]).st_rdev


def _is_rolled_out(one):
    status = one.get("status", {})
    if one["kind"] == "DaemonSet":
        wanted, keys = status["desiredNumberScheduled"], ("updatedNumberScheduled", "numberReady")
    elif one["kind"] in ("StatefulSet", "Deployment"):
        wanted, keys = one["spec"]["replicas"], ("replicas", "updatedReplicas", "readyReplicas")
    else:
        return True
    is_seen = status.get("observedGeneration") == one["metadata"]["generation"]
    return is_seen and all(status.get(key) == wanted for key in keys)


class Pod:
    def __init__(self, kubelet, found):
        self.kubelet, self.metadata, self.spec = kubelet, found["metadata"], found["spec"]
        self.name, (self.container,) = self.metadata["name"], self.spec["containers"]
        self.is_ready, self._process, self._volumes = False, None, {}
        self.folder = kubelet.folder / self.metadata["uid"]
        self.folder.mkdir()
        # A DaemonSet names the host. Every other pod goes to the first.
        pinned = re.search(
            r'"metadata.name", "operator": "In", "values": \["(.*?)"', json.dumps(self.spec)
        )
        self.host = pinned[1] if pinned else "gpu-1"
        self.address = next(_ADDRESSES)
        run("ip", "netns", "add", self.address)
        wire = f"link add {self.address} up master pods type veth peer eth0 netns {self.address}"
        run("ip", *wire.split())
        steps = f"link set lo up\nlink set eth0 up\naddr add {self.address}/16 dev eth0\n"
        run("ip", "-n", self.address, "-batch", "-", input=steps)

    def port(self, name):
        return {port["name"]: port["containerPort"] for port in self.container["ports"]}[name]

    def log(self):
        path = self.folder / "log"
        return path.read_text() if path.exists() else ""

    def execute(self, *command, **options):
        """As `kubectl exec` does."""
        return run(*self._sandbox(self.container), *command, **options)

    def refresh(self, hosts):
        _rewrite(self.folder / "hosts", hosts.encode())
        for volume in self.spec["volumes"]:
            self._volumes[volume["name"]] = self._volume(volume)

    def keep_running(self):
        # The tests have no vLLM, so its pod only lends its surroundings to `execute`.
        is_node = self.container["name"] == "kvdockd"
        if is_node and self._process is None:
            self._start()
        assert not is_node or self._process.poll() is None, f"{self.name} has ended"
        probes = ("startupProbe", "livenessProbe", "readinessProbe") if is_node else ()
        if not self.is_ready and all(map(self._passes, probes)):
            # It has been ready for long, so that `minReadySeconds` holds nothing up.
            ready = {
                "type": "Ready",
                "status": "True",
                "lastTransitionTime": "2020-01-01T00:00:00Z",
            }
            patch = json.dumps({"status": {"phase": "Running", "conditions": [ready]}})
            self.kubelet.namespace.kubectl(
                "patch", "pod", self.name, "--subresource=status", "-p", patch
            )
            self.is_ready = True

    def stop(self, how):
        if self._process is None:
            return 0
        if self._process.poll() is None:
            os.kill(self._child, how)
        return self._process.wait(60)

    def _start(self):
        for container in self.spec.get("initContainers", []):
            run(*self._sandbox(container), *self._command(container))
        read, write = os.pipe()
        command = [
            *self._sandbox(self.container, "--info-fd", write),
            *self._command(self.container),
        ]
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(list(map(str, command)), stderr=log, pass_fds=[write])
        os.close(write)
        with os.fdopen(read) as info:
            self._child = json.load(info)["child-pid"]

    def _passes(self, probe):
        get = self.container[probe]["httpGet"]
        url = f"{get['scheme']}://{self.address}:{self.port(get['port'])}{get['path']}"
        # A kubelet verifies no certificate, and takes no proxy.
        https = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
        try:
            urllib.request.build_opener(https, urllib.request.ProxyHandler({})).open(
                url, timeout=5
            ).close()
        except OSError:
            return False
        return True

    def _variables(self, container):
        fields = {
            "metadata.name": self.name,
            "metadata.namespace": self.metadata["namespace"],
            "spec.nodeName": self.host,
        }
        known = {"PATH": "/opt/kvdock:/usr/bin"}
        for variable in container.get("env", []):
            match variable.get("valueFrom"):
                case {"fieldRef": field}:
                    value = fields[field["fieldPath"]]
                case {"configMapKeyRef": key}:
                    value = self.kubelet.objects["ConfigMap", key["name"]]["data"][key["key"]]
                case _:
                    value = _expand(variable.get("value", ""), known)
            known[variable["name"]] = value
        return known

    def _command(self, container):
        words = container.get("command", ["kvdockd"]) + container.get("args", [])
        return [_expand(word, self._variables(container)) for word in words]

    def _sandbox(self, container, *flags):
        security = self.spec["securityContext"] | container["securityContext"]
        words = [
            "ip",
            "netns",
            "exec",
            self.address,
            "bwrap",
            *flags,
            "--cap-add",
            "ALL",
            "--chdir",
            "/",
        ]
        words += ["--clearenv", "--dev", "/dev", "--proc", "/proc"]
        for name, value in self._variables(container).items():
            words += ["--setenv", name, value]
        image = {path: path for path in ("/usr", "/bin", "/lib", "/lib64", "/sys")}
        image |= {"/opt/kvdock/" + name: PROGRAMS / name for name in ("kvdockd", "kvdock")}
        mounts = [("--ro-bind-try", source, path) for path, source in image.items()]
        mounts.append(("--ro-bind", self.folder / "hosts", "/etc/hosts"))
        for mount in container.get("volumeMounts", []):
            how = "--ro-bind" if mount.get("readOnly") else "--bind"
            mounts.append((how, self._volumes[mount["name"]], mount["mountPath"]))
        for device in container.get("volumeDevices", []):
            mounts.append(("--dev-bind", self._volumes[device["name"]], device["devicePath"]))
        for how, source, path in mounts:
            # Left to itself, bwrap makes folders that only root can enter.
            words += ["--dir", os.path.dirname(path), how, source, path]
        words += ["--remount-ro", "/"] if security.get("readOnlyRootFilesystem") else []
        added = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", []))
        return [
            *words,
            *("setpriv", "--no-new-privs", "--inh-caps=-all", f"--bounding-set=-all{added}"),
            *(f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"),
            f"--groups={security['fsGroup']}",
        ]

    def _volume(self, volume):
        path, security = self.folder / volume["name"], self.spec["securityContext"]
        files, source = {}, {}
        match volume:
            case {"hostPath": on_host}:
                path = self.kubelet.folder / self.host / on_host["path"].lstrip("/")
                path.mkdir(parents=True, exist_ok=True)
                return path
            case {"persistentVolumeClaim": claim}:
                found = self.kubelet.claim(claim["claimName"])
                if isinstance(found, int):
                    if not path.exists():
                        os.mknod(path, stat.S_IFBLK | 0o600, found)
                        os.chown(path, security["runAsUser"], security["runAsGroup"])
                    return path
                path = found
            case {"configMap": source}:
                data = self.kubelet.objects["ConfigMap", source["name"]]["data"]
                files = {key: text.encode() for key, text in data.items()}
            case {"secret": source}:
                data = self.kubelet.objects["Secret", source["secretName"]]["data"]
                items = source.get("items", [{"key": key, "path": key} for key in data])
                files = {item["path"]: base64.b64decode(data[item["key"]]) for item in items}
            case {"projected": {"sources": [{"serviceAccountToken": token}]} as source}:
                ask = ("token", self.spec["serviceAccountName"], "--audience", token["audience"])
                if not path.exists():
                    files = {token["path"]: self.kubelet.namespace.kubectl("create", *ask).encode()}
            case _:
                assert "emptyDir" in volume
        path.mkdir(exist_ok=True)
        os.chown(path, 0, security["fsGroup"])
        path.chmod(0o2775)
        for name, contents in files.items():
            _rewrite(path / name, contents)
            (path / name).chmod(source["defaultMode"])
        return path


def _rewrite(path, contents):
    """In place, since the file itself may be mounted."""
    if not path.exists() or path.read_bytes() != contents:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(contents)
            file.truncate()


def _expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], text)
