# Asks for a notifier to run once in some pods of the object's namespace. See docs/notifications.md.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: bayplannotifications.cluster.bayplan}
spec:
  group: cluster.bayplan
  scope: Namespaced
  names: {kind: BayplanNotification, plural: bayplannotifications, singular: bayplannotification}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      # A column can show only one value, so each names the first node in that state.
      additionalPrinterColumns:
        - {name: Notifier, type: string, jsonPath: .spec.notifier}
        - {name: First-Unfinished, type: string, jsonPath: ".status.nodes[?(@.finished==false)].name"}
        - {name: First-Failed, type: string, jsonPath: '.status.nodes[?(@.state=="Failed")].name'}
        - {name: First-Succeeded, type: string, jsonPath: '.status.nodes[?(@.state=="Succeeded")].name'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [notifier, selector]
              x-kubernetes-validations:
                - {rule: self == oldSelf, message: the spec cannot change; create another object}
              properties:
                notifier:
                  type: string
                  description: Its name, as the pods declare it in notifiers.bayplan.
                  maxLength: 63
                  pattern: ^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$
                selector:
                  type: object
                  description: Of the pods' labels. An empty one matches every pod of the namespace.
                  properties:
                    matchLabels:
                      type: object
                      maxProperties: 32
                      additionalProperties: {type: string, maxLength: 63}
                    matchExpressions:
                      type: array
                      maxItems: 32
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                            message: give values with In and NotIn, and none with Exists and DoesNotExist
                        properties:
                          key: {type: string, minLength: 1, maxLength: 317}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, maxItems: 64, items: {type: string, maxLength: 63}}
                pod: {type: string, minLength: 1, maxLength: 253, description: Only the pod of this name.}
                container: {type: string, minLength: 1, maxLength: 63, description: Only containers of this name.}
                deadlineSeconds:
                  type: integer
                  description: No node starts later than this after the object's creation.
                  default: 120
                  minimum: 30
                  maximum: 3600
            status:
              type: object
              default: {}
              properties:
                # Nodes append to it with JSON patches, so it always exists. As a list of type `map`, it would
                # be repeated in managedFields, which every node reads at every poll.
                nodes:
                  type: array
                  description: The answer of each node that has a matching pod.
                  default: []
                  maxItems: 1000
                  x-kubernetes-list-type: atomic
                  items:
                    type: object
                    required: [name, state, finished]
                    properties:
                      name: {type: string, maxLength: 253}
                      state: {type: string, enum: [Waiting, Running, Succeeded, Failed, Skipped]}
                      finished: {type: boolean, description: The answer will not change any more.}
                      message: {type: string, maxLength: 300}
                      omitted: {type: integer, description: How many results there was no room for.}
                      results:
                        type: array
                        maxItems: 500
                        items:
                          type: object
                          required: [pod, outcome]
                          properties:
                            pod: {type: string, maxLength: 253}
                            container: {type: string, maxLength: 63}
                            outcome: {type: string, enum: [succeeded, failed, timed-out, unknown, skipped]}
                            message: {type: string, maxLength: 300}
