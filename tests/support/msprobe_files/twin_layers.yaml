TopLayer: {trunk: body, readout: head}
Trunk: {entry: project, stages: layers}
Stage: {widen: w1, relu: act, narrow: w2}
