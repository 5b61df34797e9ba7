"""A plugin that does what its configuration says, and writes down each call.

For each call the configuration may hold the reply as JSON, `bytes` to send in its place, or a list of
`mishaps`, of which each call uses up one.
"""

import json
import os
import time
from pathlib import Path

from agent import kit
from agent.kit import Plugin, Refuse, Retry, serve, v1


class Scripted(Plugin):
    def configure(self, config, setup):
        self.config, self.log = config, Path(config["log"])
        kit._VERSION = config.get("version", 1)
        self.play("configure", setup, v1.Agreement)

    def list_devices(self):
        return self.play("list", v1.ListDevicesRequest(), v1.Inventory)

    def admit(self, candidate):
        return self.play("admit", candidate, v1.Admission)

    def allocate(self, allocation):
        return self.play("allocate", allocation, v1.Changes)

    def release(self, allocation):
        self.play("release", allocation, v1.Released)

    def play(self, call, request, kind):
        with self.log.open("a+") as log:
            log.seek(0)
            before = sum(json.loads(line)[0] == call for line in log)
            print(json.dumps([call, request.to_dict()]), file=log)
        script = dict(self.config.get(call, {}))
        match [*script.pop("mishaps", [])[before:], ""][0]:
            case "hang":
                while self.log.exists() and not self.log.with_name("go").exists():
                    time.sleep(0.01)
            case "crash":
                os._exit(1)
            case "retry":
                raise Retry("busy")
            case "refuse":
                raise Refuse("not today\n\x1b[2J")
            case "bug":
                raise KeyError("a secret")
        if "bytes" not in script:
            return kind.from_dict(script)
        reply = kind(refusal="never sent")
        reply.SerializeToString = lambda: bytes.fromhex(script["bytes"]) * script.get("times", 1)
        return reply


serve(Scripted())
