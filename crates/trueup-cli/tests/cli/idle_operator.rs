//! An operator with the usual command line, which never reconciles anything.

const CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: chores.example.com}
spec:
  group: example.com
  names: {kind: Chore, plural: chores}
  scope: Namespaced
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          status: {type: object, properties: {conditions: {type: array, items: {type: object}}}}
";

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    match arguments.last().unwrap().as_str() {
        "crds" => print!("{CRD}"),
        "--fail" => std::process::exit(7),
        _ => {
            let address = std::env::var("TRUEUP_INSPECT_BIND_ADDRESS").unwrap();
            std::net::TcpListener::bind(address).unwrap().incoming().for_each(drop);
        }
    }
}
