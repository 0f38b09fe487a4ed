//! Plans whose finished steps not every node can record.

use remuda_common::wire::PLAN_MARKS;

use super::*;
use crate::model::{PlanOrigin, Purpose};

#[test]
fn a_plan_with_marks_waits_for_a_node_that_can_set_them() {
    let mut bench = Bench::new();
    bench.join("older", 4, &[offer("a")]);
    let mut image = parallel("r", &["a"], 1);
    let repository_path = Some("prd.json".to_owned());
    image.spec.purpose =
        Purpose::Plan(PlanOrigin { has_marks: true, repository_path, ..PlanOrigin::default() });
    bench.submit(image);
    assert!(bench.running("r").is_empty());

    let capabilities = vec![PLAN_MARKS.to_owned()];
    let profile = NodeProfile { slots: 4, offers: vec![offer("a")], capabilities, ..NodeProfile::default() };
    let hello =
        Hello { name: "newer".into(), profile, status: Default::default(), attempts: BTreeSet::new() };
    bench.scheduler.handle_hello(hello).unwrap();
    bench.commit();
    assert_eq!(bench.places("r"), ["a@newer"]);
}
