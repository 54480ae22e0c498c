from setuptools import Distribution, setup


class WithDataFiles(Distribution):
    # An editable install asks under this name, and would leave out amp_shim.pth.
    has_data = Distribution.has_data_files


setup(distclass=WithDataFiles)
