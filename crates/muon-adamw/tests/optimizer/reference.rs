//! Both algorithms in float64, written from their formulas. Only options come from the crate.

use std::collections::BTreeMap;

use muon_adamw::Options;
use muon_adamw::options::{Algorithm, LrScale};

type Matrix = Vec<Vec<f64>>;

fn transpose(x: &Matrix) -> Matrix {
    (0..x[0].len()).map(|column| x.iter().map(|row| row[column]).collect()).collect()
}

fn product(left: &Matrix, right: &Matrix) -> Matrix {
    let columns = transpose(right);
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    left.iter().map(|row| columns.iter().map(|column| dot(row, column)).collect()).collect()
}

pub fn norm<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    let values: Vec<f64> = values.into_iter().copied().collect();
    let peak = values.iter().fold(f64::MIN_POSITIVE, |peak, value| value.abs().max(peak));
    peak * values.iter().map(|value| (value / peak).powi(2)).sum::<f64>().sqrt()
}

fn newton_schulz(mut x: Matrix, options: &Options) -> Matrix {
    let eps = if options.lr_scale == LrScale::GraftAdamW { 0.0 } else { options.ns_eps };
    let divisor = options.ns_coefficients.norm_margin() * norm(x.iter().flatten()) + eps;
    x.iter_mut().flatten().filter(|_| divisor > 0.0).for_each(|value| *value /= divisor);
    for [a, b, c] in options.ns_coefficients.table(options.ns_steps) {
        let gram = product(&x, &transpose(&x));
        let cubic = product(&gram, &x);
        let quintic = product(&gram, &cubic);
        let terms = cubic.iter().flatten().zip(quintic.iter().flatten());
        x.iter_mut().flatten().zip(terms).for_each(|(x, (y, z))| *x = a * *x + b * y + c * z);
    }
    x
}

/// The factor on O, from one matrix's gradient, direction, O and longer side.
fn graft(
    [v, t, usual]: &mut [f64; 3],
    [g, u, o]: [&[f64]; 3],
    side: f64,
    options: &Options,
) -> f64 {
    let (mu, beta, count) = (options.momentum, options.betas[1], g.len() as f64);
    let square = (norm(g) / count.sqrt()).powi(2);
    *t += 1.0;
    *v = beta * *v + (1.0 - beta.powf(if *v == 0.0 { *t } else { 1.0 })) * square;
    // Of each gradient, the latest first.
    let weight = |age| match options.nesterov {
        true => mu.powi(age + 1) + f64::from(age == 0),
        false => mu.powi(age),
    };
    let weights: Vec<f64> = (0..*t as i32).map(weight).collect();
    let (length, total) = (norm(u), weights.iter().sum::<f64>());
    let alignment: f64 = u.iter().zip(o).map(|(u, o)| u / length * o).sum();
    let root = (*v / (1.0 - beta.powf(*t))).sqrt().max(length / total / count.sqrt()) + options.eps;
    let damping = (length / (1.1 * root * norm(&weights) * count.sqrt())).powi(3).clamp(0.5, 1.0);
    let factor = damping * length / total / (root * alignment);
    let size = if alignment > 0.0 { (factor / side.sqrt()).min(1.1 * *usual + 0.03) } else { 0.0 };
    if square > 0.0 {
        *usual = 0.9 * *usual + 0.1 * size;
    }
    size * side.sqrt()
}

/// For each independent matrix, the row-major indices of its entries in the parameter.
fn matrices(shape: &[usize], options: &Options) -> Vec<Vec<Vec<usize>>> {
    let (height, width) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let swapped = |at| at - at % (height * width) + at % height * width + at / height % width;
    let order: Vec<usize> = (0..shape.iter().product())
        .map(|at| if options.muon_transposed { swapped(at) } else { at })
        .collect();
    let (rows, columns) = match options.muon_shape.as_deref() {
        Some(&[.., rows, columns]) => (rows, columns),
        _ if options.muon_transposed => (width, height),
        _ => (height, width),
    };
    let sizes = options.muon_split_sizes.clone().unwrap_or(vec![rows]);
    let mut found = Vec::new();
    for matrix in order.chunks(rows * columns) {
        let owners = sizes.iter().enumerate().flat_map(|(part, &size)| vec![part; size]).cycle();
        let mut parts = vec![Vec::new(); sizes.len()];
        matrix.chunks(columns).zip(owners).for_each(|(row, part)| parts[part].push(row.to_vec()));
        found.extend(parts);
    }
    found
}

/// One parameter's state.
pub struct Reference {
    shape: Vec<usize>,
    steps: i32,
    first: Vec<f64>,
    second: Vec<f64>,
    largest: Vec<f64>,
    /// The graft's v, t and usual size, by the first index of the matrix.
    graft: BTreeMap<usize, [f64; 3]>,
}

impl Reference {
    pub fn new(shape: &[usize]) -> Self {
        let zeros = || vec![0.0; shape.iter().product()];
        Self {
            shape: shape.into(),
            steps: 0,
            first: zeros(),
            second: zeros(),
            largest: zeros(),
            graft: BTreeMap::new(),
        }
    }

    /// U of W ← W·(1 − lr·weight_decay) − lr·U.
    pub fn update(&mut self, gradient: &[f64], options: &Options) -> Vec<f64> {
        let sign = if options.maximize { -1.0 } else { 1.0 };
        let gradient: Vec<f64> = gradient.iter().map(|g| sign * g).collect();
        self.steps += 1;
        match options.algorithm {
            Algorithm::Muon => self.muon(&gradient, options),
            Algorithm::AdamW => self.adamw(&gradient, options),
        }
    }

    fn adamw(&mut self, gradient: &[f64], options: &Options) -> Vec<f64> {
        let [beta1, beta2] = options.betas;
        let entry = |(at, g): (usize, &f64)| {
            self.first[at] = beta1 * self.first[at] + (1.0 - beta1) * g;
            self.second[at] = beta2 * self.second[at] + (1.0 - beta2) * g * g;
            self.largest[at] = self.largest[at].max(self.second[at]);
            let second = if options.amsgrad { self.largest[at] } else { self.second[at] };
            let root = (second / (1.0 - beta2.powi(self.steps))).sqrt();
            self.first[at] / (1.0 - beta1.powi(self.steps)) / (root + options.eps)
        };
        gradient.iter().enumerate().map(entry).collect()
    }

    fn muon(&mut self, gradient: &[f64], options: &Options) -> Vec<f64> {
        let mu = options.momentum;
        self.first.iter_mut().zip(gradient).for_each(|(m, g)| *m = mu * *m + g);
        let direction = |&at: &usize| match options.nesterov {
            true => gradient[at] + mu * self.first[at],
            false => self.first[at],
        };
        let mut update = vec![0.0; gradient.len()];
        if options.lr_scale != LrScale::GraftAdamW {
            self.graft.clear();
        }
        for indices in matrices(&self.shape, options) {
            let input = indices.iter().map(|row| row.iter().map(direction).collect()).collect();
            let mut x = newton_schulz(input, options);
            let (rows, columns, size) =
                (x.len() as f64, x[0].len() as f64, norm(x.iter().flatten()));
            if let Some(beta) = options.normuon_beta2 {
                for (row, indices) in x.iter_mut().zip(&indices) {
                    let moment = &mut self.second[indices[0]];
                    *moment = beta * *moment + (1.0 - beta) * norm(&*row).powi(2) / columns;
                    row.iter_mut().for_each(|value| *value /= moment.sqrt() + 1e-10);
                }
            }
            let restore = size / norm(x.iter().flatten());
            x.iter_mut().flatten().for_each(|value| *value *= restore);
            let scale = match options.lr_scale {
                LrScale::MatchRmsAdamW => 0.2 * rows.max(columns).sqrt(),
                LrScale::Original => (rows / columns).max(1.0).sqrt(),
                LrScale::Spectral => (rows / columns).sqrt(),
                LrScale::None => 1.0,
                LrScale::GraftAdamW => {
                    let steps = if self.steps > 1 { (10.0 / (1.0 - mu)).round() } else { 0.0 };
                    let start = [0.0, steps, 3.0];
                    let statistics = self.graft.entry(indices[0][0]).or_insert(start);
                    let g: Vec<f64> = indices.iter().flatten().map(|&at| gradient[at]).collect();
                    let u: Vec<f64> = indices.iter().flatten().map(direction).collect();
                    graft(statistics, [&g, &u, &x.concat()], rows.max(columns), options)
                }
            };
            let entries = indices.iter().flatten().zip(x.iter().flatten());
            entries.for_each(|(&at, value)| {
                update[at] = if scale == 0.0 { 0.0 } else { scale * value }
            });
        }
        update
    }
}
