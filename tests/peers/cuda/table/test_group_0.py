from tests.peers.cuda.table import running


def test_a_third_of_the_table(machine):
    running.check_on_the_harness_and_under_nvrtc(machine, 0)
