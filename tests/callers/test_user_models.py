import subprocess
import sys


def test_a_user_model_with_a_uuid_key_and_e_mail_login():
    command = (
        "-m django test tests.odd_users.scenario --noinput --settings tests.odd_users.settings"
    )
    run = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "Ran 1 test" in run.stderr
