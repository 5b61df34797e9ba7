"""What the tests of the publisher share."""


def sandbox(served, control_plane, name, annotations=None, **options):
    """A pod that the runtime and the API server know by one uid."""
    pod = served.run_pod(name, annotations=annotations, quietly=True)
    pod.uid = control_plane.add_pod(name, **options)
    return pod
