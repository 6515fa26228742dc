//! Draws dependents as SVG, each in the column after the last one that it waits for.

use super::{
    history::Dependent,
    html::{Markup, html},
};

const WIDTH: usize = 156;
const HEIGHT: usize = 46;
const COLUMN: usize = WIDTH + 56;
const ROW: usize = HEIGHT + 16;
const MARGIN: usize = 2;
/// So many letters fit in a box.
const LETTERS: usize = 17;

pub(super) fn draw(dependents: &[Dependent]) -> Markup {
    let index = |name: &String| dependents.iter().position(|dependent| dependent.name == *name);
    let edges: Vec<_> = dependents
        .iter()
        .enumerate()
        .flat_map(|(to, dependent)| dependent.after.iter().filter_map(index).map(move |from| (from, to)))
        .collect();
    // No chain is longer than the number of dependents.
    let mut columns = vec![0; dependents.len()];
    for &(from, to) in dependents.iter().flat_map(|_| &edges) {
        columns[to] = columns[to].max(columns[from] + 1);
    }
    let row = |at: usize| columns[..at].iter().filter(|column| **column == columns[at]).count();
    let corners: Vec<_> =
        (0..dependents.len()).map(|at| (MARGIN + columns[at] * COLUMN, MARGIN + row(at) * ROW)).collect();

    let arrows = edges.iter().map(|&(from, to)| {
        let ((x1, y1), (x2, y2)) = (corners[from], corners[to]);
        let (x1, y1, y2) = (x1 + WIDTH, y1 + HEIGHT / 2, y2 + HEIGHT / 2);
        let bend = x2.saturating_sub((COLUMN - WIDTH) / 2);
        html!(
            r#"<path class="edge" d="M{} {}C{} {} {} {} {} {}" marker-end="url(#tip)"/>"#,
            x1,
            y1,
            bend,
            y1,
            bend,
            y2,
            x2,
            y2
        )
    });
    let boxes = dependents.iter().zip(&corners).map(|(Dependent { name, state, .. }, (x, y))| {
        let label = match name.char_indices().nth(LETTERS) {
            Some(_) => name.chars().take(LETTERS - 1).chain(['…']).collect(),
            None => name.clone(),
        };
        html!(
            r#"<g class="{}" transform="translate({} {})"><title>{}</title><rect width="{}" height="{}" rx="6"/><text x="12" y="20" class="name">{}</text><text x="12" y="37">{}</text></g>"#,
            state, x, y, name, WIDTH, HEIGHT, label, state
        )
    });
    let (right, bottom) = corners.iter().fold((0, 0), |(right, bottom), (x, y)| (right.max(*x), bottom.max(*y)));
    html!(
        r#"<svg role="img" aria-label="The dependents, in their order" width="{}" height="{}"><marker id="tip" markerWidth="6" markerHeight="6" refX="6" refY="3" orient="auto"><path d="M0 0L6 3L0 6z"/></marker>{}{}</svg>"#,
        right + WIDTH + MARGIN,
        bottom + HEIGHT + MARGIN,
        arrows.collect::<Markup>(),
        boxes.collect::<Markup>()
    )
}
