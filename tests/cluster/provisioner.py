"""Stands in for a storage driver: each claim gets a directory in ./volumes. Its class says what kind of driver.

plain     ignores a request to clone, as the local-path provisioner does
cloning   clones
sized     refuses to clone, as a CSI driver without that capability does, and holds a claim to its size
"""

import json
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

TRUST = ssl.create_default_context(cafile="tls.crt")
HEADERS = {"authorization": f"Bearer {Path('token').read_text().strip()}", "content-type": "application/json"}


def ask(path, body=None):
    request = urllib.request.Request(f"https://127.0.0.1{path}", body and json.dumps(body).encode(), HEADERS)
    return urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUST)
    ).open(request)


def provide(claim):
    spec, name, namespace = claim["spec"], claim["metadata"]["name"], claim["metadata"]["namespace"]
    kind, size, source = spec["storageClassName"], spec["resources"]["requests"]["storage"], spec.get("dataSource")
    reference = {"kind": "PersistentVolumeClaim", "name": name, "namespace": namespace, "uid": claim["metadata"]["uid"]}
    if source and kind == "sized":
        event = {"metadata": {"generateName": name}, "involvedObject": reference, "reason": "ProvisioningFailed"}
        return ask(f"/api/v1/namespaces/{namespace}/events", event)
    directory = Path("volumes", name).absolute()
    directory.mkdir(exist_ok=True)
    if kind == "sized":
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size.rstrip('i')}", "claim", directory], check=True)
    if source and kind == "cloning":
        subprocess.run(["cp", "-aT", Path("volumes", source["name"]), directory], check=True)
    directory.chmod(0o777)
    volume = {
        "accessModes": spec["accessModes"],
        "capacity": {"storage": size},
        "claimRef": reference,
        "hostPath": {"path": str(directory)},
        "storageClassName": kind,
    }
    return ask("/api/v1/persistentvolumes", {"metadata": {"name": reference["uid"]}, "spec": volume})


for kind in ["cloning", "sized", "plain"]:
    annotations = {"storageclass.kubernetes.io/is-default-class": str(kind == "plain").lower()}
    metadata = {"name": kind, "annotations": annotations}
    ask("/apis/storage.k8s.io/v1/storageclasses", {"metadata": metadata, "provisioner": "example.com/directories"})

seen = set()
while True:
    try:
        for line in ask("/api/v1/persistentvolumeclaims?watch=true"):
            claim = json.loads(line)["object"]
            uid, annotations = claim["metadata"].get("uid"), claim["metadata"].get("annotations", {})
            if uid not in seen and "volume.kubernetes.io/storage-provisioner" in annotations:
                provide(claim)
                seen.add(uid)
    except Exception as error:
        print(error, flush=True)
        time.sleep(0.2)
