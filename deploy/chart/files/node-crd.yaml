# One object for each node, with the node's name. `kubectl get bayplannodes` is the view of the whole cluster.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: bayplannodes.cluster.bayplan}
spec:
  group: cluster.bayplan
  scope: Cluster
  names: {kind: BayplanNode, plural: bayplannodes, singular: bayplannode}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Version, type: string, jsonPath: .status.version}
        - {name: Configuration, type: string, jsonPath: .status.configuration}
        - {name: Problems, type: string, jsonPath: .status.problems}
        - {name: Rollout, type: string, jsonPath: .status.rollout.summary}
        - {name: Preview, type: string, jsonPath: .status.preview.summary}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status:
              type: object
              properties:
                version: {type: string, description: The release that is installed.}
                configuration: {type: string, description: "The files that are in force, the chart's with its revision."}
                problems: {type: string, description: "How many problems there are, by reason."}
                problemList:
                  type: array
                  description: The first problems, as sentences.
                  items: {type: string}
                rollout: &result
                  type: object
                  description: What the chart's last pod on this node has found.
                  properties:
                    revision: {type: string}
                    time: {type: string, format: date-time}
                    summary: {type: string}
                    details: {type: array, items: {type: string}}
                preview: *result
