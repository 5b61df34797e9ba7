"""What the tests of the publisher share."""

from agent.cluster import kube


def denial(api, words):
    """A function that makes a call, and says whether a policy has denied it with these words."""

    def denied(*arguments):
        try:
            api.call(*arguments)
        except kube.ApiError as error:
            return words in str(error)

    return denied


def sandbox(served, control_plane, name, annotations=None, **options):
    """A pod that the runtime and the API server know by one uid."""
    pod = served.run_pod(name, annotations=annotations, quietly=True)
    pod.uid = control_plane.add_pod(name, **options)
    return pod
