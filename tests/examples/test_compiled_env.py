import re
import runpy

from tests.support import ROOT


def test_the_controller_parks_the_puck_unless_the_wind_is_strong(capsys):
    runpy.run_path(str(ROOT / "examples" / "compiled_env.py"), run_name="__main__")
    calm, stormy = map(int, re.findall(r"parked in (\d+)%", capsys.readouterr().out))
    assert calm == 100
    assert stormy < 60
