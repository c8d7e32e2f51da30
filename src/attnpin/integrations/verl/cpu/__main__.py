"""In the place of `python -m verl.trainer.main_ppo`, with the same arguments."""

import sys

from attnpin.integrations.verl.cpu.launching import main_ppo

sys.exit(main_ppo(sys.argv[1:], {}).returncode)
