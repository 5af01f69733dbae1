from tensorkit.nn.attention import *
from tensorkit.nn.first_order import *
from tensorkit.nn.history import *
from tensorkit.nn.layer import *
from tensorkit.nn.layers import *
from tensorkit.nn.lbfgs import *
from tensorkit.nn.levenberg import *
from tensorkit.nn.losses import *
from tensorkit.nn.normalization import *
from tensorkit.nn.paths import *
from tensorkit.nn.recurrent import *
from tensorkit.nn.saving import load as load
from tensorkit.nn.schedules import *
from tensorkit.nn.trainer import *
from tensorkit.nn.windowed import *
