import tomllib

from agent import config_files
from agent.rollout import drop_in


def test_each_value_has_its_source(host, bayplan):
    host.configure('CPU.Min-Shared = 2\nprofiles."my.db".match = {}')
    host.config.write_text("rlimits.max.core = 0\n" + host.config.read_text())
    tables = [("config", {"cpu": {"pin": "opt-in"}}), ("group radio", {"rlimits": {"max": {"core": "1Mi"}}})]
    chart = host.config.with_name("conf.d") / drop_in.NAME
    chart.write_text(drop_in.render("r1", tables))
    status, shown = bayplan("config", "--json")
    values = {each["key"]: (each["value"], each["source"], each["chart_values"]) for each in shown["values"]}
    local = values["cpu.min_shared"][1]
    assert (status, local in shown["files"], local != str(chart)) == (0, True, True)
    assert values["cpu.min_shared"] == (2, local, "")
    assert values['profiles."my.db".match'] == ({}, local, "")
    assert values["cpu.pin"] == ("opt-in", str(chart), "config")
    assert values["rlimits.max.core"] == ("1Mi", str(chart), "group radio")
    assert values["cpu.shared_by"] == ("slices", "default", "")

    text = bayplan("config")[1]
    assert f'rlimits.max.core = "1Mi"  # {chart}, group radio\n' in text
    assert tomllib.loads(text)["cpu"]["min_shared"] == 2


def test_wrong_files_show_the_last_good_configuration(host, bayplan):
    config_files.Source(str(host.config)).remember()
    host.configure('cpu.pin = "never"')
    status, shown = bayplan("config", "--json")
    assert (status, "cpu.pin cannot be 'never'" in shown["error"]) == (3, True)
    assert {each["key"]: each["value"] for each in shown["values"]}["cpu.pin"] == "guaranteed"
