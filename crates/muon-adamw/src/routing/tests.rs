use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn hidden(shape: &[usize], layout: WeightLayout) -> Description {
    Description::new(0, "w", shape, Role::Hidden).with_layout(layout)
}

fn route_of(parameter: Description, per_head: bool) -> Result<Route> {
    Ok(Routing::with_overrides(&[parameter], &[], per_head)?.routes[0].clone())
}

fn matrices(shape: &[usize], layout: WeightLayout) -> Vec<(usize, usize)> {
    route_of(hidden(shape, layout), false).unwrap().matrices().collect()
}

#[test]
fn a_tied_parameter_counts_once_under_its_strongest_role() {
    let routing = Routing::new(&[
        Description::new(7, "projection", &[10, 4], Role::Hidden),
        Description::new(7, "table", &[10, 4], Role::Embedding),
    ])
    .unwrap();
    assert_eq!((routing.numel(Algorithm::Muon), routing.numel(Algorithm::AdamW)), (0, 40));
    assert_eq!(routing.routes[0].names, ["projection", "table"]);
}

#[test]
fn layouts_give_the_unfused_matrices() {
    let transposed = WeightLayout { transposed: true, ..WeightLayout::default() };
    assert_eq!(matrices(&[256, 8, 3, 3], WeightLayout::convolution(1)), [(256, 72)]);
    assert_eq!(matrices(&[8, 2, 3], WeightLayout::convolution(2)), [(4, 6); 2]);
    assert_eq!(matrices(&[4, 16, 32], WeightLayout::default()), [(16, 32); 4]);
    assert_eq!(matrices(&[6, 5], WeightLayout { stack: 2, ..transposed.clone() }), [(5, 3); 2]);
    assert_eq!(
        matrices(&[4, 6], WeightLayout { parts: Parts::Equal(2), ..transposed }),
        [(3, 4); 2]
    );
    let grouped = WeightLayout::fused(Parts::Interleaved(vec![4, 2, 2]));
    assert_eq!(matrices(&[16, 5], grouped), [(8, 5), (4, 5), (4, 5)]);
}

#[test]
fn weights_that_are_no_real_matrices_go_to_adamw() {
    let reason = |shape, layout| route_of(hidden(shape, layout), false).unwrap().reason;
    assert_eq!(reason(&[8, 1, 3, 3], WeightLayout::convolution(8)), Reason::Depthwise);
    assert_eq!(reason(&[1, 8, 3, 3], WeightLayout::convolution(1)), Reason::Vector);
    assert_eq!(reason(&[4, 1, 8], WeightLayout::default()), Reason::Vector);
    assert_eq!(reason(&[0, 8], WeightLayout::default()), Reason::Vector);
}

#[test]
fn heads_must_not_straddle_parts() {
    let layout =
        |head_dim| WeightLayout { head_dim, ..WeightLayout::fused(Parts::Sizes(vec![4, 2])) };
    let heads = route_of(hidden(&[6, 5], layout(Some(2))), true).unwrap();
    assert_eq!(heads.matrices().collect::<Vec<_>>(), [(2, 5); 3]);
    let error = route_of(hidden(&[6, 5], layout(Some(3))), true).unwrap_err();
    assert!(error.to_string().contains("4 rows do not divide by 3"), "{error}");
}

#[test]
fn an_override_for_muon_passes_over_a_bias() {
    let parameters = [
        Description::new(0, "head.weight", &[3, 4], Role::Head),
        Description::new(1, "head.bias", &[3], Role::Bias),
    ];
    let to_muon = |ids| [Override { ids, algorithm: Some(Algorithm::Muon), ..Override::default() }];
    let routing = Routing::with_overrides(&parameters, &to_muon(vec![0, 1]), false).unwrap();
    assert_eq!(
        routing.groups().iter().map(|g| routing.routes[g[0]].logical_group()).collect::<Vec<_>>(),
        ["muon_decay", "adamw_no_decay"]
    );
    assert!(Routing::with_overrides(&parameters, &to_muon(vec![1]), false).is_err());
}

#[test]
fn rows_fold_only_the_numbers_that_vary() {
    let layer = |id| Description::new(id, format!("stages.2.blocks.{id}.w"), &[4, 8], Role::Hidden);
    let rows = Routing::new(&[layer(0), layer(1), layer(2)]).unwrap().rows();
    assert_eq!(rows.len(), 1);
    assert_eq!(
        (&rows[0].names[0][..], rows[0].count, rows[0].numel),
        ("stages.2.blocks.*.w", 3, 96)
    );
}

#[test]
fn memory_counts_master_weights_step_counts_and_stored_types() {
    let routing = |element_size| {
        let parameters = [(0, Role::Hidden), (1, Role::Head)].map(|(id, role)| Description {
            element_size,
            ..Description::new(id, "w", &[2, 5], role)
        });
        let routing = Routing::new(&parameters).unwrap();
        (routing.state_bytes(), routing.adamw_only_state_bytes())
    };
    assert_eq!([2, 4, 8].map(routing), [(204, 88), (124, 168), (244, 328)]);
}

#[test]
fn advice_names_matrices_but_not_the_vectors_stacked_beside_them() {
    let parameters = [("0.w", &[32, 20, 24][..]), ("1.w", &[32, 20, 24]), ("1.b", &[32, 24])];
    let unknown = |(id, (name, shape))| Description::new(id, name, shape, Role::Unknown);
    let parameters: Vec<_> = parameters.into_iter().enumerate().map(unknown).collect();
    let advice = Routing::new(&parameters).unwrap().advice().unwrap();
    assert!(advice.contains(r#"overrides={"*.w": "muon"};"#), "{advice}");
}

#[test]
fn the_audit_reports_every_kind_of_fault_at_once() {
    let model = [(0, "a"), (1, "b"), (2, "c"), (2, "d")].map(|(id, name)| ModelParameter {
        id,
        name: name.into(),
        trainable: true,
    });
    let members =
        [(1, "b"), (1, "b"), (2, "c"), (9, "gone")].map(|(id, name)| (id, vec![name.into()]));
    let group = HeldGroup { algorithm: None, routed: true, members: members.into() };
    let Err(Error::Routing(faults)) = audit(&model, &[group]) else { panic!("no fault found") };
    let expected =
        ["optimizer: 'a'", "'b' (groups [0, 0])", "model: 'gone'", "'c' is now 'c' = 'd'"];
    assert_eq!(faults.len(), expected.len());
    for (fault, text) in faults.iter().zip(expected) {
        assert!(fault.contains(text), "{fault}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(0), ..Default::default() })]
    #[test]
    fn any_layout_is_refused_or_covers_the_weight(
        shape in prop::collection::vec(prop::sample::select(vec![0_usize, 1, 2, 6, 12, 24]), 0..5),
        sizes in prop::collection::vec(0_usize..7, 0..4),
        (kind, stack) in (0_usize..3, 0_usize..4),
        (transposed, kernel) in any::<(bool, bool)>(),
        head_dim in prop::option::of(0_usize..4),
    ) {
        let parts = match kind {
            0 => Parts::Equal(sizes.len()),
            1 => Parts::Sizes(sizes),
            _ => Parts::Interleaved(sizes),
        };
        let layout = WeightLayout { parts, stack, transposed, kernel, head_dim };
        if let Ok(route) = route_of(hidden(&shape, layout), true) {
            let covered: usize = route.matrices().map(|(rows, columns)| rows * columns).sum();
            let expected = if route.algorithm == Algorithm::Muon { shape.iter().product() } else { 0 };
            prop_assert_eq!(covered, expected);
        }
    }
}
