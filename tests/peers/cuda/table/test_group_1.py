from tests.peers.cuda.table import running


def test_a_third_of_the_table(gpu, machine):
    running.check_on_the_harness_and_under_nvrtc(gpu, machine, 1)
