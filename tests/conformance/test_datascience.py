"""The `datascience` image, whose numpy and pandas are loaded before the run."""

import base64

import pytest

pytestmark = [pytest.mark.only("container"), pytest.mark.native]

IMAGE = {"image": "datascience"}


def test_its_libraries_work_and_a_plot_comes_back(server):
    code = """
import sys
print('pandas' in sys.modules)
import IPython, PIL.Image, matplotlib.pyplot as plt, pandas, scipy.linalg, sklearn.linear_model, sympy
frame = pandas.DataFrame({'x': [1, 2, 3], 'y': [2, 4, 6]})
print(round(sklearn.linear_model.LinearRegression().fit(frame[['x']], frame.y).coef_[0]), sympy.sqrt(8))
frame.plot(); plt.savefig('plot.png')
"""
    result = server.execute(code, collect=["plot.png"], **IMAGE)
    assert (result["stdout"], result["stderr"]) == ("True\n2 2*sqrt(2)\n", "")
    assert base64.b64decode(result["files"][0]["content"]).startswith(b"\x89PNG")


def test_numpys_generator_differs_in_each_sandbox(server):
    assert len({server.output("import numpy; print(numpy.random.rand())", **IMAGE) for _ in range(3)}) == 3


@pytest.mark.parametrize("env", [{}, {"TZ": "UTC"}], ids=["preloaded", "cold"])
def test_numpy_imports_with_one_process_allowed(server, env):
    code = "import numpy; print((numpy.ones((500, 500)) @ numpy.ones((500, 500)))[0, 0])"
    assert server.output(code, limits={"processes": 1}, env=env, **IMAGE) == "500.0\n"


def test_a_setting_that_numpy_reads_at_import_takes_effect(server):
    code = "import os, numpy; print(len(os.listdir('/proc/self/task')))"
    assert server.output(code, **IMAGE) == "1\n"
    assert server.output(code, limits={"cpus": 2}, **IMAGE) == "2\n"
